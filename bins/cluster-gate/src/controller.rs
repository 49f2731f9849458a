//! The Lease holder's controller: reconciles everything that is held, and runs the resulting jobs.
//!
//! Each pass starts from the caches alone, so a new Lease holder has no state to recover.

mod reconcile;

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use futures::future::select_all;
use keyrail_kube::run_fair_work_queue;
use reconcile::Reconciler;
use tokio::{sync::Notify, time::sleep};

use crate::{
    classes::ClassCache, gate::Gate, jobs::QueuedJob, kinds::ServedKinds, metrics::MissingCounts,
    pods::HeldPod, reachability::Reachability, registration::Registrar,
};

const RESYNC_INTERVAL: Duration = Duration::from_secs(1);
/// After a pass, pause for this many times its duration, so that a storm of changes leaves time for
/// the writes.
const PAUSE_FACTOR: u32 = 3;

pub async fn run(gate: &Gate, registrar: &Registrar<'_>) {
    let held = HeldPod::watch(&gate.client);
    let classes = ClassCache::default();
    let kinds = ServedKinds::default();
    let reachability = Reachability::default();
    let backlog = RefCell::new(Vec::new());
    let cache_changed = Notify::new();
    let has_work = Notify::new();
    let _reset_gauges = ResetGaugesOnDrop(gate);

    let reconciling = async {
        let mut changes = vec![
            held.changes(),
            gate.policies.changes(),
            gate.namespaces.changes(),
        ];
        changes.extend(
            gate.inventory
                .changes()
                .chain(gate.postgres.iter().flat_map(|postgres| postgres.changes())),
        );
        // Without these, a Pod that only a policy holds would seem to need nothing.
        tokio::join!(
            held.until_loaded(),
            gate.policies.until_loaded(),
            gate.namespaces.until_loaded()
        );
        loop {
            let start = Instant::now();
            let reconciler = Reconciler::new(gate, registrar, &classes, &kinds, &reachability);
            backlog.replace(reconciler.run(held.values()));
            has_work.notify_one();
            sleep(start.elapsed() * PAUSE_FACTOR).await;
            tokio::select! {
                _ = select_all(changes.iter_mut().map(|changes| Box::pin(changes.any()))) => {}
                () = cache_changed.notified() => {}
                () = sleep(RESYNC_INTERVAL) => {}
            }
        }
    };
    let writing = run_fair_work_queue(
        || backlog.borrow().clone(),
        QueuedJob::namespace,
        async || has_work.notified().await,
        async |queued: &QueuedJob| gate.writer.perform(queued).await,
    );
    tokio::join!(
        reconciling,
        writing,
        classes.run(&gate.inventory.bus, &cache_changed),
        kinds.run(gate, &cache_changed),
        reachability.run(gate, &cache_changed)
    );
}

/// Resets the gauges when the Lease is lost, so that a sum over replicas counts nothing twice.
struct ResetGaugesOnDrop<'a>(&'a Gate);

impl Drop for ResetGaugesOnDrop<'_> {
    fn drop(&mut self) {
        self.0.metrics.set_gauges([], MissingCounts::new());
        self.0.metrics.unreachable.set(0);
    }
}
