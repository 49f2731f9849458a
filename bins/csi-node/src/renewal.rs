//! Keeps published volumes current. Each has a task of its own, so one that fails delays no other.

mod volume;

use std::{collections::HashMap, sync::Arc, time::Duration};

use keyrail_runtime::Metrics;
use keyrail_volume::{Notice, file_name::FileName};
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use crate::publish::Publisher;

/// So that news for a whole class neither floods the issuer nor takes every core from new mounts.
const AT_ONCE: usize = 4;

pub struct Renewer {
    node: Arc<Publisher>,
    check_every: Duration,
    turns: Semaphore,
    renewals: Family<[(&'static str, &'static str); 1], Counter>,
    volumes: Gauge,
    first_expiry: Gauge,
}

pub fn overwritten(name: &FileName) -> Notice {
    let fix = "to keep a change, make it in a copy outside the volume";
    Notice::new(
        "FileOverwritten",
        format_args!("{name} had been changed in the Pod, and was replaced: {fix}"),
    )
}

impl Renewer {
    pub fn new(node: Arc<Publisher>, check_every: Duration, metrics: &Metrics) -> Arc<Self> {
        Arc::new(Self {
            node,
            check_every,
            turns: Semaphore::new(AT_ONCE),
            renewals: metrics.add(
                "renewals",
                "Attempts to keep a volume current, by outcome",
                Family::default(),
            ),
            volumes: metrics.add("volumes", "Volumes on this node", Gauge::default()),
            first_expiry: metrics.add(
                "certificate_expiry_timestamp_seconds",
                "When a running Pod's certificate first expires, or 0",
                Gauge::default(),
            ),
        })
    }

    pub async fn run(self: Arc<Self>) {
        let (mut changes, mut tasks) = (self.node.store.changes(), HashMap::new());
        loop {
            let records = self.node.store.records();
            let mut before = std::mem::take(&mut tasks);
            for record in &records {
                let start = || {
                    AbortOnDropHandle::new(tokio::spawn(volume::tend(
                        self.clone(),
                        record.target.clone(),
                    )))
                };
                let running = before
                    .remove(&record.target)
                    .filter(|task: &AbortOnDropHandle<()>| !task.is_finished());
                tasks.insert(record.target.clone(), running.unwrap_or_else(start));
            }
            drop(before);
            let running = records.iter().filter(|record| {
                self.node
                    .pods
                    .cached(&record.pod)
                    .is_some_and(|pod| !pod.is_finished)
            });
            self.first_expiry.set(
                running
                    .filter_map(|record| record.times.expires_at)
                    .min()
                    .map_or(0, |time| time.as_second()),
            );
            self.volumes
                .set(records.len().try_into().unwrap_or(i64::MAX));
            // A burst of mounts is looked at once.
            tokio::time::sleep(Duration::from_millis(200)).await;
            let _ = tokio::time::timeout(Duration::from_secs(10), changes.changed()).await;
        }
    }
}
