//! Carries out each workload's next step, and tells its Pods what holds them up.

use std::{collections::HashMap, fmt, time::Duration};

use jiff::{SignedDuration, Timestamp};
use keyrail_api::pod;
use keyrail_kube::{
    CallError,
    event::{Event, Kind, Recorder},
    next_second, run_fair_work_queue,
};
use keyrail_runtime::{Metrics, clock};
use keyrail_volume::{PodId, Reason};
use kube::Client;
use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use tokio::time::Instant;

use crate::{
    eviction::{self, Answer},
    plan::{Step, Workload, is_terminating},
    pods::Pod,
    workloads::{WorkloadId, Workloads},
};

/// A wait is no news until the Pod is this late.
const LATE: SignedDuration = SignedDuration::from_secs(15);
/// The pause after a refusal grows with the delay, within these bounds.
const PAUSE: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(60));
/// How long a controller that does not say its size is expected to replace an evicted Pod.
const EXPECT_SUCCESSOR_FOR: Duration = Duration::from_secs(3600);

pub struct Restarter {
    workloads: Workloads,
    client: Client,
    recorder: Recorder,
    memory: Mutex<Memory>,
    evictions: Family<[(&'static str, &'static str); 1], Counter>,
    overdue: Gauge,
}

/// What the caches do not show. A new leader starts without it.
#[derive(Default)]
struct Memory {
    /// Each workload's last eviction, from just before the call.
    last: HashMap<WorkloadId, Eviction>,
    /// Until when each blocked Pod is passed over.
    blocked: HashMap<PodId, Instant>,
}

struct Eviction {
    pod: PodId,
    size_before: usize,
    at: Instant,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Job {
    pod: PodId,
    restart_at: Timestamp,
    action: Action,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Action {
    Evict { workload: WorkloadId, size: usize },
    Warn(String),
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.action {
            Action::Evict { .. } => write!(f, "evict Pod {}", self.pod),
            Action::Warn(_) => write!(f, "write an Event on Pod {}", self.pod),
        }
    }
}

impl Restarter {
    pub fn new(
        workloads: Workloads,
        client: Client,
        recorder: Recorder,
        metrics: &Metrics,
    ) -> Self {
        Self {
            workloads,
            client,
            recorder,
            memory: Mutex::default(),
            evictions: metrics.add(
                "evictions",
                "Attempts to evict a Pod, by outcome",
                Family::default(),
            ),
            overdue: metrics.add(
                "restarts_overdue",
                "Pods that have outlived their restart time",
                Gauge::default(),
            ),
        }
    }

    pub async fn run(&self) {
        let _on_lost_lease = ResetOnDrop(&self.overdue);
        let perform = async |job: &Job| match &job.action {
            Action::Evict { workload, size } => self.evict(job, workload, *size).await,
            Action::Warn(cause) => {
                self.warn(job, Reason::RestartDelayed, cause);
                Ok(())
            }
        };
        run_fair_work_queue(
            || self.due(),
            |job| job.pod.namespace.as_str(),
            // Restart times are known long before, so that is soon enough.
            next_second,
            perform,
        )
        .await;
    }

    fn due(&self) -> Vec<Job> {
        let (workloads, now) = (self.workloads.with_restart_times(), clock::now());
        let pods = workloads.values().flat_map(|workload| &workload.pods);
        let overdue = pods.filter(|pod| !is_terminating(pod) && is_late(pod, now));
        self.overdue
            .set(overdue.count().try_into().unwrap_or(i64::MAX));
        let mut memory = self.memory.lock();
        memory.forget_what_is_past();
        let mut jobs: Vec<_> = workloads
            .into_iter()
            .filter_map(|(id, workload)| memory.job(id, workload, now))
            .collect();
        jobs.sort_by_key(|job| job.restart_at);
        jobs
    }

    async fn evict(
        &self,
        job: &Job,
        workload: &WorkloadId,
        size_before: usize,
    ) -> Result<(), CallError> {
        let eviction = Eviction {
            pod: job.pod.clone(),
            size_before,
            at: Instant::now(),
        };
        self.memory.lock().last.insert(workload.clone(), eviction);
        let answer = eviction::evict(&self.client, &job.pod).await;
        match answer.inspect_err(|_| self.count("failed"))? {
            Answer::Gone => {}
            Answer::Evicted => {
                self.count("evicted");
                tracing::info!(pod = %job.pod, restart_at = %job.restart_at, "evicted");
                let message = format!(
                    "evicted, since its volumes need a restart by {:.0}",
                    job.restart_at
                );
                let pod = pod::reference(&job.pod);
                let event = Event::new(Kind::Normal, pod, "Restarting", message);
                self.recorder.record(event);
            }
            Answer::Blocked(cause) => {
                self.count("blocked");
                let delay = clock::now().duration_since(job.restart_at).unsigned_abs();
                self.memory.lock().note_blocked(
                    workload,
                    &job.pod,
                    (delay / 4).clamp(PAUSE.0, PAUSE.1),
                );
                let cause = format!("it cannot be evicted: {cause}");
                self.warn(job, Reason::RestartBlocked, &cause);
            }
        }
        Ok(())
    }

    fn warn(&self, job: &Job, reason: Reason, cause: &str) {
        let message = format!(
            "the Pod's volumes need a restart by {:.0}, and {cause}",
            job.restart_at
        );
        let event = Event::warning(pod::reference(&job.pod), reason, &message);
        if self.recorder.record(event) {
            tracing::warn!(pod = %job.pod, %reason, "{message}");
        }
    }

    fn count(&self, outcome: &'static str) {
        self.evictions.get_or_create(&[("outcome", outcome)]).inc();
    }
}

impl Memory {
    fn job(&self, id: WorkloadId, mut workload: Workload, now: Timestamp) -> Option<Job> {
        let last = self.last.get(&id);
        if workload.replicas == 0 {
            workload.replicas = last.map_or(0, |last| last.size_before);
        }
        // Until the cache shows that the last Pod is going, it is the only one that may go.
        let unsettled = last.map(|last| &last.pod).filter(|last| {
            workload
                .pods
                .iter()
                .any(|pod| pod.id == **last && pod.restart_at.is_some() && !is_terminating(pod))
        });
        let is_candidate = |pod: &Pod| {
            unsettled.map_or(!self.blocked.contains_key(&pod.id), |last| pod.id == *last)
        };
        let (pod, action) = match workload.next(now, is_candidate) {
            Step::Evict(pod) => (
                pod,
                Action::Evict {
                    workload: id,
                    size: workload.size().max(workload.replicas),
                },
            ),
            Step::Wait(pod, obstacle) if is_late(pod, now) => {
                (pod, Action::Warn(obstacle.to_string()))
            }
            Step::Wait(..) | Step::Nothing => return None,
        };
        Some(Job {
            pod: pod.id.clone(),
            restart_at: pod.restart_at?,
            action,
        })
    }

    /// A budget may select only this Pod, so the others get their turns meanwhile.
    fn note_blocked(&mut self, workload: &WorkloadId, pod: &PodId, pause: Duration) {
        self.last.remove(workload);
        self.blocked.insert(pod.clone(), Instant::now() + pause);
    }

    fn forget_what_is_past(&mut self) {
        self.last
            .retain(|_, it| it.at.elapsed() < EXPECT_SUCCESSOR_FOR);
        self.blocked.retain(|_, until| Instant::now() < *until);
    }
}

fn is_late(pod: &Pod, now: Timestamp) -> bool {
    pod.restart_at
        .is_some_and(|time| now.duration_since(time) > LATE)
}

/// Only the leader may report a count.
struct ResetOnDrop<'a>(&'a Gauge);

impl Drop for ResetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.set(0);
    }
}
