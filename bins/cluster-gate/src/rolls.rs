//! Rolls a workload with Reloader's annotations when a key that it uses has changed.
//!
//! What it had last is recorded on the workload itself, so a new Lease holder misses no change and
//! repeats no roll. The roll is a change of the template, so a bad value stops at the first Pod.

mod key;
mod look;
mod record;
mod sources;
mod turns;
mod wishes;
mod workload;
mod write;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashSet},
    num::NonZero,
    sync::Arc,
    time::Duration,
};

use futures::future::select_all;
use keyrail_kube::{Key, event::Recorder, run_fair_work_queue};
use keyrail_runtime::{ByNamespace, Server, clock};
use kube::Client;
use prometheus_client::metrics::counter::Counter;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use self::{key::DigestKey, look::Look, sources::Sources, workload::Workloads, write::Job};

/// Also the precision of a workload's quiet time.
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(next_help_heading = "Rolls")]
pub struct RollFlags {
    /// Roll workloads that have Reloader's annotations when their Secrets or ConfigMaps change
    #[arg(long, env = "KEYRAIL_ROLL_ON_CHANGE")]
    roll_on_change: bool,

    /// How many of them roll at once. One namespace has at most half of that
    #[arg(long, env = "KEYRAIL_ROLLS_AT_ONCE", default_value = "10")]
    rolls_at_once: NonZero<usize>,
}

pub struct Rolls {
    client: Client,
    namespace: String,
    recorder: Recorder,
    flags: RollFlags,
    rolls: Counter,
    held: ByNamespace,
}

impl Rolls {
    pub fn new(server: &Server, client: Client, recorder: Recorder, flags: RollFlags) -> Self {
        Self {
            client,
            namespace: server.namespace.clone(),
            recorder,
            flags,
            rolls: server.metrics.add(
                "rolls",
                "Workloads that were rolled for a change",
                Counter::default(),
            ),
            held: ByNamespace::new(
                &server.metrics,
                "rolls_held",
                "Annotated workloads that cannot be rolled",
            ),
        }
    }

    /// Runs until the future is dropped.
    pub async fn run(&self) {
        if !self.flags.roll_on_change {
            return;
        }
        let key = Arc::new(DigestKey::load(&self.client, &self.namespace).await);
        let (workloads, sources) = (
            Workloads::watch(&self.client),
            Arc::new(Sources::watch(&self.client)),
        );
        let refused = RefCell::new(HashSet::new());
        let (jobs, has_jobs) = (RefCell::new(Vec::new()), Notify::new());
        let _on_lost_lease = self.held.cleared_on_drop();
        // `None` stands for every namespace.
        let (changed, has_changed) = (RefCell::new(BTreeSet::from([None])), Notify::new());
        let noting = async {
            let mut all = Vec::from_iter(workloads.changes().chain(sources.changes()));
            loop {
                let (key, ..) = select_all(all.iter_mut().map(|it| Box::pin(it.next()))).await;
                changed.borrow_mut().insert(key.map(|it: Key| it.namespace));
                has_changed.notify_one();
            }
        };
        let looking = async {
            let mut looks = BTreeMap::<String, Look>::new();
            loop {
                sleep(BETWEEN_LOOKS).await;
                if !(workloads.is_current() && sources.is_current()) {
                    jobs.take();
                    continue;
                }
                let all = workloads.by_namespace();
                looks.retain(|namespace, _| all.contains_key(namespace));
                let (news, refused) = (changed.take(), refused.take());
                for (namespace, workloads) in &all {
                    let look = looks.entry(namespace.clone()).or_default();
                    look.is_outdated |=
                        news.contains(&None) || news.contains(&Some(namespace.clone()));
                    look.advance(workloads, &sources, &key, &self.recorder)
                        .await;
                    let pending = look.pending.iter_mut();
                    pending
                        .filter(|it| refused.contains(it.0))
                        .for_each(|it| it.1.step_back(Instant::now()));
                }
                let held = looks
                    .iter()
                    .flat_map(|(name, it)| it.held.iter().map(|_| name.as_str()));
                self.held.count(held);
                let pending = Vec::from_iter(looks.values().flat_map(|it| it.pending.values()));
                let rolling = all
                    .values()
                    .flatten()
                    .filter(|it| it.is_rolling(clock::now()));
                jobs.replace(turns::due(
                    &pending,
                    rolling,
                    self.flags.rolls_at_once.get(),
                    Instant::now(),
                ));
                has_jobs.notify_one();
                if looks.values().all(Look::is_idle) && changed.borrow().is_empty() {
                    has_changed.notified().await;
                }
            }
        };
        let writing = run_fair_work_queue(
            || jobs.borrow().clone(),
            Job::namespace,
            async || has_jobs.notified().await,
            async |job: &Job| {
                self.write(job).await.inspect_err(|error| {
                    let uid = (!error.is_outage()).then(|| job.workload.uid().to_owned());
                    refused.borrow_mut().extend(uid);
                })
            },
        );
        tokio::join!(noting, looking, writing);
    }
}
