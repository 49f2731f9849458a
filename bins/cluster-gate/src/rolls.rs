//! Rolls a workload with Reloader's annotations when a key that it uses has changed.
//!
//! What it had last is recorded on the workload itself, so a new Lease holder misses no change and
//! repeats no roll. The roll is a change of the template, so a bad value stops at the first Pod.

mod key;
mod record;
mod sources;
mod turns;
mod wishes;
mod workload;
mod write;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    num::NonZero,
    sync::Arc,
    time::Duration,
};

use futures::future::select_all;
use keyrail_kube::{
    Key,
    event::{Event, Kind, Recorder},
    run_fair_work_queue,
};
use keyrail_runtime::{ByNamespace, Server, clock};
use kube::Client;
use prometheus_client::metrics::counter::Counter;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use self::{
    key::DigestKey,
    record::Step,
    sources::Sources,
    turns::Pending,
    workload::{Workload, Workloads},
    write::Job,
};

/// Also the precision of a workload's quiet time.
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);
/// After a look, its namespace waits this many times as long, so that no tenant's patterns take over.
const PAUSE_FACTOR: u32 = 10;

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

/// What the last look at a namespace found.
#[derive(Default)]
struct Look {
    /// By the workload's UID.
    pending: HashMap<String, Pending>,
    held: usize,
    not_before: Option<Instant>,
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
        let key = DigestKey::load(&self.client, &self.namespace).await;
        let (workloads, sources) = (Workloads::watch(&self.client), Sources::watch(&self.client));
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
                let news = changed.take();
                for (namespace, workloads) in &all {
                    let (look, name) = (
                        looks.entry(namespace.clone()).or_default(),
                        Some(namespace.clone()),
                    );
                    if !(news.contains(&None) || news.contains(&name)) {
                        continue;
                    } else if look.not_before.is_some_and(|it| Instant::now() < it) {
                        changed.borrow_mut().insert(name);
                    } else {
                        self.look(look, workloads, &sources, &key).await;
                    }
                }
                self.held.set(
                    looks
                        .iter()
                        .filter(|it| it.1.held > 0)
                        .map(|(name, it)| (name.as_str(), it.held as i64))
                        .collect(),
                );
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
                if pending.is_empty() && changed.borrow().is_empty() {
                    has_changed.notified().await;
                }
            }
        };
        let writing = run_fair_work_queue(
            || jobs.borrow().clone(),
            Job::namespace,
            async || has_jobs.notified().await,
            async |job: &Job| self.write(job).await,
        );
        tokio::join!(noting, looking, writing);
    }

    async fn look(
        &self,
        look: &mut Look,
        workloads: &[Arc<Workload>],
        sources: &Sources,
        key: &DigestKey,
    ) {
        let (began, mut before) = (Instant::now(), std::mem::take(look).pending);
        for workload in workloads {
            match record::step(workload, sources, key) {
                Step::Nothing => {}
                Step::Hold { cause, is_trouble } => {
                    let message = format!("it does not roll on changes, since {cause}");
                    if is_trouble {
                        look.held += 1;
                        self.recorder.record(Event::new(
                            Kind::Wait,
                            workload.reference.clone(),
                            "RollHeld",
                            message,
                        ));
                    }
                }
                Step::Write(plan) => {
                    let uid = workload.uid().to_owned();
                    let pending = Pending::of(
                        workload.clone(),
                        Arc::new(plan),
                        before.remove(&uid),
                        Instant::now(),
                    );
                    look.pending.insert(uid, pending);
                }
            }
            // The same task renews the Lease.
            tokio::task::yield_now().await;
        }
        look.not_before = Some(Instant::now() + began.elapsed() * PAUSE_FACTOR);
    }
}
