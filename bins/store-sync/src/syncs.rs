//! Keeps the Secret of each SecretSync, through the providers on the Lease holder's own node. No other
//! node sees the content. While nothing changes, it writes nothing.

mod fetch;
mod schedule;
mod secret;
mod status;
mod tokens;

use std::{
    cell::Cell, collections::HashMap, fmt, num::NonZero, path::PathBuf, sync::Arc, time::Duration,
};

use k8s_openapi::api::core::v1::Secret;
use keyrail_api::secrets_store::{Class, REFRESH_ANNOTATION, Rotation, SecretSync};
use keyrail_fair::{RateLimit, weight};
use keyrail_kube::{CallError, Key, Mirror, Quota, call, run_fair_work_queue};
use keyrail_runtime::{ByNamespace, Server, clock};
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher,
};
use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family};
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use self::{
    fetch::Fetcher,
    schedule::{Memo, Seen},
    secret::{Content, LABEL},
    status::Synced,
};
use crate::Caches;

const QUOTA: Quota<SecretSync> = Quota {
    mib_per_namespace: 24,
    weigh,
};
const SECRETS: Quota<Content> = Quota {
    mib_per_namespace: 8,
    weigh: |_| 0,
};
/// For each namespace. Each fetch also costs the API server a token.
const FETCHES_PER_SECOND: NonZero<u32> = NonZero::new(100).unwrap();
const LONGEST_SLEEP: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
#[command(next_help_heading = "SecretSync")]
pub struct SyncFlags {
    /// Keep the Secrets of SecretSyncs, through the providers on this node, which is the Pod's own
    #[arg(long, env = "KEYRAIL_SYNC_NODE", requires = "pod_uid", value_parser = ObjectName::typed)]
    sync_node: Option<ObjectName>,

    /// The Pod's UID, by which a provider finds its volume `inbox`
    #[arg(long, env = "KEYRAIL_POD_UID")]
    pod_uid: Option<String>,

    /// Where that volume is mounted
    #[arg(
        long,
        env = "KEYRAIL_INBOX_DIR",
        default_value = "/var/run/keyrail/inbox"
    )]
    inbox_dir: PathBuf,

    /// The kubelet's root directory
    #[arg(long, env = "KEYRAIL_KUBELET_DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,

    /// Where providers put their sockets
    #[arg(long, env = "KEYRAIL_PROVIDER_DIRS", value_delimiter = ',', default_value = keyrail_provider::DIRECTORIES)]
    provider_dirs: Vec<PathBuf>,

    /// How often a SecretSync is fetched again, unless its class says otherwise
    #[arg(long, env = "KEYRAIL_ROTATION_INTERVAL", default_value = "1h")]
    rotation_interval: Rotation,
}

/// With the count of its finished rounds, so that each has one job at a time, and the next is new.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Job(Key, u64);

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "write the status of SecretSync {}", self.0)
    }
}

pub struct Syncs {
    caches: Arc<Caches>,
    fetcher: Fetcher,
    usual_rotation: Rotation,
    rate: RateLimit,
    fetches: Family<[(&'static str, &'static str); 1], Counter>,
    failing: ByNamespace,
}

/// What a Lease holder knows.
struct Term {
    syncs: Mirror<SecretSync>,
    secrets: Mirror<Content>,
    memos: Mutex<HashMap<Key, Memo>>,
}

impl Term {
    /// What a Secret holds. While the watch cannot tell, it is taken to be as it was written.
    fn stored(&self, key: &Key, last: Option<&Memo>) -> Option<Content> {
        let seen = self.secrets.get(key).map(|it| *it);
        let is_blind = self.secrets.staleness().is_some()
            || (seen.is_none() && self.secrets.omission(key).is_some());
        last.filter(|_| is_blind).and_then(Memo::content).or(seen)
    }
}

impl Syncs {
    /// `None` unless the flags ask for it.
    pub fn new(server: &Server, caches: Arc<Caches>, flags: SyncFlags) -> Option<Self> {
        Some(Self {
            usual_rotation: flags.rotation_interval,
            fetcher: Fetcher::new(server, caches.client.clone(), flags)?,
            caches,
            rate: RateLimit::per_second(FETCHES_PER_SECOND),
            fetches: server.metrics.add(
                "secret_sync_fetches",
                "Fetches for SecretSyncs, by outcome",
                Family::default(),
            ),
            failing: ByNamespace::new(
                &server.metrics,
                "secret_syncs_failing",
                "SecretSyncs whose Secret is not current",
            ),
        })
    }

    /// Runs until the future is dropped.
    pub async fn run(&self) {
        let (client, classes, all) = (
            &self.caches.client,
            &self.caches.classes,
            watcher::Config::default,
        );
        // Small pages, since a list has the values.
        let ours = all().labels(LABEL).page_size(25);
        let term = Term {
            syncs: Mirror::with_quota("SecretSyncs", Api::all(client.clone()), all(), QUOTA, slim),
            secrets: Mirror::with_quota(
                "their Secrets",
                Api::all(client.clone()),
                ours,
                SECRETS,
                |it: Secret| Some(Content::of(&it)),
            ),
            memos: Mutex::default(),
        };
        let (mut of_syncs, mut of_secrets, mut of_classes) = (
            term.syncs.changes(),
            term.secrets.changes(),
            classes.changes(),
        );
        tokio::join!(
            term.syncs.until_loaded(),
            term.secrets.until_loaded(),
            classes.until_loaded()
        );
        let _on_lost_lease = self.failing.cleared_on_drop();
        let next = Cell::new(Instant::now());
        let due = || {
            let (jobs, soonest) = self.due(&term);
            next.set(soonest);
            jobs
        };
        let changed = async || {
            tokio::select! {
                () = of_syncs.any() => {}
                () = of_secrets.any() => {}
                () = of_classes.any() => {}
                () = sleep_until(next.get()) => {}
            }
        };
        let perform = async |job: &Job| self.round(&term, job).await;
        run_fair_work_queue(due, |job| &job.0.namespace, changed, perform).await;
    }

    /// The jobs, and when the next falls due by time.
    fn due(&self, term: &Term) -> (Vec<Job>, Instant) {
        let (syncs, now, mut memos) = (term.syncs.entries(), Instant::now(), term.memos.lock());
        let (mut jobs, mut soonest) = (Vec::new(), now + LONGEST_SLEEP);
        for (key, sync) in &syncs {
            let memo = memos.get(key);
            let is_news = memo.is_none_or(|it| {
                it.is_outdated(&self.seen(key, sync), term.stored(key, memo).as_ref())
            });
            match memo.and_then(|it| it.next) {
                Some(time) if !is_news && time > now => soonest = soonest.min(time),
                None if !is_news => {}
                _ => {
                    // What someone waits for goes before what is only repeated, and that by its turn.
                    let rank = (sync.status.is_some(), !is_news, memo.and_then(|it| it.next));
                    jobs.push((rank, Job(key.clone(), memo.map_or(0, |it| it.round))));
                }
            }
        }
        if memos.len() > syncs.len() {
            memos.retain(|key, _| term.syncs.get(key).is_some());
        }
        let failing = syncs.iter().filter(|(_, it)| it.fault().is_some());
        self.failing
            .count(failing.map(|(key, _)| key.namespace.as_str()));
        jobs.sort_by_key(|(rank, _)| *rank);
        (jobs.into_iter().map(|(_, job)| job).collect(), soonest)
    }

    fn seen(&self, key: &Key, sync: &SecretSync) -> Seen {
        let class = Key::new(&key.namespace, sync.spec.secret_provider_class_name.trim());
        Seen::of(sync, self.caches.classes.version(&class))
    }

    async fn round(&self, term: &Term, Job(key, round): &Job) -> Result<(), CallError> {
        let Some(sync) = term.syncs.get(key) else {
            return Ok(());
        };
        let (seen, last) = (self.seen(key, &sync), term.memos.lock().get(key).cloned());
        let mut memo = Memo::begin(round + 1, seen);
        let outcome = async {
            let class = self.class(key, &sync).await?;
            let (hash, stored) = (status::hash(&sync, &class), term.stored(key, last.as_ref()));
            let rotation = class.rotation.unwrap_or(self.usual_rotation);
            // A store may mint new credentials on each read, so it is not asked without a reason.
            if let Some(stored) = stored.filter(|it| {
                status::is_current(&sync, &hash)
                    && last.as_ref().is_none_or(|last| last.can_skip(it))
            }) {
                memo.resume(
                    stored,
                    rotation,
                    last.as_ref(),
                    status::age(&sync, clock::now()),
                );
                return Ok(None);
            }
            self.rate.take(&key.namespace).await;
            let (content, is_written) = self.fetcher.sync(key, &sync, &class).await?;
            memo.succeed(content, rotation);
            let warning = class
                .warnings
                .iter()
                .find(|it| it.is(Reason::InvalidRotation))
                .cloned();
            Ok(Some(Synced {
                hash,
                is_written,
                warning,
            }))
        };
        let outcome: Option<Result<_, Notice>> = outcome.await.transpose();
        let has_failed = outcome.as_ref().is_some_and(Result::is_err);
        let exists = term.stored(key, last.as_ref()).is_some();
        let written = match outcome {
            Some(outcome) => self.report(key, &sync, outcome, exists).await,
            None => Ok(()),
        };
        if has_failed || written.is_err() {
            memo.fail(last.as_ref());
        }
        term.memos.lock().insert(key.clone(), memo);
        written
    }

    async fn class(&self, key: &Key, sync: &SecretSync) -> Result<Arc<Class>, Notice> {
        let name = fetch::name(
            "secretProviderClassName",
            &sync.spec.secret_provider_class_name,
        )?;
        let namespace = fetch::name("its namespace", &key.namespace)?;
        if self
            .caches
            .classes
            .version(&Key::new(&namespace, &name))
            .is_none()
        {
            let cause = format_args!(
                "there is no SecretProviderClass {name} in namespace {namespace}: create it"
            );
            return Err(Notice::new(Reason::WaitingForClass, cause));
        }
        self.caches.classes.get(&namespace, &name).await
    }

    async fn report(
        &self,
        key: &Key,
        sync: &SecretSync,
        outcome: Result<Synced, Notice>,
        exists: bool,
    ) -> Result<(), CallError> {
        let label = match &outcome {
            Ok(it) if it.is_written => "changed",
            Ok(_) => "unchanged",
            Err(_) => "failed",
        };
        self.fetches.get_or_create(&[("outcome", label)]).inc();
        let Some(status) = status::after(sync, outcome, exists, clock::now()) else {
            return Ok(());
        };
        tracing::info!(sync = %key, outcome = label, "its status changes");
        let api = Api::<SecretSync>::namespaced(self.caches.client.clone(), &key.namespace);
        let patch = Patch::Merge(json!({"metadata": {"uid": sync.metadata.uid}, "status": status}));
        match call(api.patch_status(&key.name, &PatchParams::default(), &patch)).await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }
}

fn slim(mut sync: SecretSync) -> Option<SecretSync> {
    (sync.metadata.managed_fields, sync.metadata.labels) = (None, None);
    sync.annotations_mut()
        .retain(|key, _| key == REFRESH_ANNOTATION);
    // Its Secret is about to be collected, and must not be written again.
    sync.metadata.deletion_timestamp.is_none().then_some(sync)
}

/// Twice its text allows for what each string takes. Tenants can fill its maps and its list.
fn weigh(sync: &SecretSync) -> usize {
    let target = &sync.spec.secret_object;
    let maps = [&target.labels, &target.annotations].into_iter().flatten();
    let keys = target
        .data
        .iter()
        .flatten()
        .flat_map(|it| [&it.source_path, &it.target_key]);
    let text = serde_json::to_vec(sync).map_or(0, |it| it.len());
    size_of::<SecretSync>()
        + 2 * text
        + maps.map(weight::of_map).sum::<usize>()
        + weight::of_strings(keys)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_has_room_for_six_thousand() {
        let target = json!({"type": "Opaque", "data": [{"sourcePath": "password", "targetKey": "password"}]});
        let spec = json!({"secretProviderClassName": "orders", "serviceAccountName": "orders", "secretObject": target});
        let metadata =
            json!({"namespace": "shop", "name": "orders", "uid": "0".repeat(36), "generation": 1});
        let mut sync: SecretSync =
            serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        let synced = Synced {
            hash: "0".repeat(32),
            is_written: true,
            warning: None,
        };
        sync.status = status::after(&sync, Ok(synced), true, clock::now());
        assert!(
            6000 * (weigh(&sync) + 256) < QUOTA.mib_per_namespace << 20,
            "{}",
            weigh(&sync)
        );
    }
}
