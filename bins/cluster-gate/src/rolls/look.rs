//! What one namespace's workloads need. It is found in slices of time, so that no tenant holds up another.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use keyrail_kube::event::{Event, Kind, Recorder};
use keyrail_runtime::clock;
use tokio::time::Instant;

use super::{
    key::DigestKey,
    record::{self, Step},
    sources::Sources,
    turns::Pending,
    workload::Workload,
};

const SLICE: Duration = Duration::from_millis(50);
/// After a slice, its namespace waits this many times as long.
const PAUSE_FACTOR: u32 = 5;
/// Of the plans that wait. Writing one causes another look, which finds the rest.
const MOST_BYTES: usize = 2 << 20;

/// Each map is by the workload's UID.
#[derive(Default)]
pub struct Look {
    /// Something has changed since the last look began.
    pub is_outdated: bool,
    pub pending: HashMap<String, Pending>,
    pub held: HashSet<String>,
    /// The highest that its record has had.
    serials: HashMap<String, u64>,
    /// Those that this look has yet to reach.
    rest: HashSet<String>,
    not_before: Option<Instant>,
}

impl Look {
    pub fn is_idle(&self) -> bool {
        !self.is_outdated && self.rest.is_empty() && self.pending.is_empty()
    }

    /// One slice, if there is work and the namespace has had its pause.
    pub async fn advance(
        &mut self,
        workloads: &[Arc<Workload>],
        sources: &Arc<Sources>,
        key: &Arc<DigestKey>,
        recorder: &Recorder,
    ) {
        let began = Instant::now();
        if (self.rest.is_empty() && !self.is_outdated)
            || self.not_before.is_some_and(|it| began < it)
        {
            return;
        }
        let uids = HashSet::<_>::from_iter(workloads.iter().map(|it| it.uid().to_owned()));
        self.pending.retain(|uid, _| uids.contains(uid));
        self.serials.retain(|uid, _| uids.contains(uid));
        self.held.retain(|uid| uids.contains(uid));
        self.rest.retain(|uid| uids.contains(uid));
        if self.rest.is_empty() && std::mem::take(&mut self.is_outdated) {
            self.rest = uids;
        }
        let with_serial = |workload: &Arc<Workload>| {
            let highest = self.serials.entry(workload.uid().to_owned()).or_default();
            *highest = workload
                .record
                .as_ref()
                .map_or(0, |it| it.serial)
                .max(*highest);
            (workload.clone(), *highest)
        };
        let queue = Vec::from_iter(
            workloads
                .iter()
                .filter(|it| self.rest.contains(it.uid()))
                .map(with_serial),
        );
        let (sources, key) = (sources.clone(), key.clone());
        // This task also renews the Lease.
        let steps = clock::blocking(move || {
            let began = std::time::Instant::now();
            let in_time = queue.into_iter().take_while(|_| began.elapsed() < SLICE);
            Vec::from_iter(
                in_time.map(|(it, serial)| (record::step(&it, serial, &*sources, &key), it)),
            )
        });
        let mut bytes: usize = self.pending.values().map(Pending::weight).sum();
        for (step, workload) in steps.await.unwrap_or_default() {
            let uid = workload.uid().to_owned();
            let before = self.pending.remove(&uid);
            bytes -= before.as_ref().map_or(0, Pending::weight);
            self.rest.remove(&uid);
            self.held.remove(&uid);
            match step {
                Step::Hold {
                    cause,
                    is_trouble: true,
                } => {
                    let message = format!("it does not roll on changes, since {cause}");
                    recorder.record(Event::new(
                        Kind::Wait,
                        workload.reference.clone(),
                        "RollHeld",
                        message,
                    ));
                    self.held.insert(uid);
                }
                Step::Write(plan) if bytes < MOST_BYTES => {
                    bytes += plan.weight;
                    self.pending.insert(
                        uid,
                        Pending::of(workload, Arc::new(plan), before, Instant::now()),
                    );
                }
                _ => {}
            }
        }
        self.not_before = Some(Instant::now() + began.elapsed() * PAUSE_FACTOR);
    }
}
