//! Carries out each workload's next step, and tells its Pods what holds them up.

use std::{collections::HashMap, fmt, time::Duration};

use jiff::{SignedDuration, Timestamp};
use keyrail_api::pod::{self, RESTART_ANNOTATION};
use keyrail_kube::{
    CallError,
    event::{Event, Kind, Recorder},
    next_second, run_fair_work_queue,
};
use keyrail_runtime::{ByNamespace, Metrics, clock};
use keyrail_volume::{PodId, Reason};
use kube::Client;
use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family};
use tokio::time::Instant;

use crate::{
    eviction::{self, Answer},
    plan::{Step, Workload, is_terminating},
    pods::{Controller, Pod},
    surge,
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
    overdue: ByNamespace,
}

/// What the caches do not show. A new leader starts without it.
#[derive(Default)]
struct Memory {
    /// Each workload's last eviction or release, from just before the call.
    last: HashMap<WorkloadId, Eviction>,
    /// Until when each blocked Pod is passed over.
    blocked: HashMap<PodId, Instant>,
    /// Until when no Pod of each workload is written, after a refusal.
    refused: HashMap<WorkloadId, Instant>,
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
    Evict {
        workload: WorkloadId,
        size: usize,
    },
    Surge {
        workload: WorkloadId,
        replica_set: Controller,
    },
    GiveBack {
        workload: WorkloadId,
        replica_set: Controller,
    },
    Warn(String),
    WarnOfTemplate,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.action {
            Action::Evict { .. } => write!(f, "evict Pod {}", self.pod),
            Action::Surge { .. } => write!(f, "release Pod {} from its ReplicaSet", self.pod),
            Action::GiveBack { .. } => write!(f, "give Pod {} back to its ReplicaSet", self.pod),
            Action::Warn(_) | Action::WarnOfTemplate => {
                write!(f, "write an Event on Pod {}", self.pod)
            }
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
            overdue: ByNamespace::new(
                metrics,
                "restarts_overdue",
                "Pods that have outlived their restart time",
            ),
        }
    }

    pub async fn run(&self) {
        let _on_lost_lease = self.overdue.cleared_on_drop();
        let perform = async |job: &Job| match &job.action {
            Action::Evict { workload, size } => self.evict(job, workload, *size).await,
            Action::Surge {
                workload,
                replica_set,
            } => self.surge(job, workload, replica_set).await,
            Action::GiveBack {
                workload,
                replica_set,
            } => {
                let answer = surge::give_back(&self.client, &job.pod, replica_set).await?;
                if self.is_accepted(
                    job,
                    workload,
                    answer,
                    "it cannot be given back to its ReplicaSet",
                ) {
                    tracing::info!(pod = %job.pod, "given back");
                }
                Ok(())
            }
            Action::WarnOfTemplate => {
                let message = format!(
                    "the Pod was created with a restart time that had passed, which is ignored: \
                     remove the annotation {RESTART_ANNOTATION}* from its workload's Pod template"
                );
                let pod = pod::reference(&job.pod);
                self.recorder
                    .record(Event::warning(pod, Reason::RestartIgnored, message));
                Ok(())
            }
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
        let (workloads, now) = (self.workloads.needing_attention(), clock::now());
        let pods = workloads.values().flat_map(|workload| &workload.pods);
        let overdue = pods.filter(|pod| !is_terminating(pod) && is_late(pod, now));
        self.overdue
            .count(overdue.map(|pod| pod.id.namespace.as_str()));
        // One Event for a workload will do, since its Pods share the template.
        let of_templates = Vec::from_iter(workloads.values().filter_map(|workload| {
            let heirs = workload.pods.iter().filter(|it| it.has_inherited_time);
            let pod = heirs.min_by_key(|it| &it.id.name)?;
            Some(Job {
                pod: pod.id.clone(),
                restart_at: pod.created_at,
                action: Action::WarnOfTemplate,
            })
        }));
        let mut memory = self.memory.lock();
        memory.forget_what_is_past();
        let mut jobs: Vec<_> = workloads
            .into_iter()
            .filter_map(|(id, workload)| memory.job(id, workload, now))
            .collect();
        jobs.sort_by_key(|job| job.restart_at);
        jobs.extend(of_templates);
        jobs
    }

    async fn surge(
        &self,
        job: &Job,
        workload: &WorkloadId,
        replica_set: &Controller,
    ) -> Result<(), CallError> {
        self.memory.lock().note_going(workload, &job.pod, 0);
        let answer = surge::release(&self.client, &job.pod, replica_set, &workload.1).await?;
        if self.is_accepted(
            job,
            workload,
            answer,
            "its successor cannot be started beside it",
        ) {
            tracing::info!(pod = %job.pod, restart_at = %job.restart_at, "released");
            self.inform(job, "Replacing", "its successor is started first");
        }
        Ok(())
    }

    /// Notes and reports a refusal.
    fn is_accepted(
        &self,
        job: &Job,
        workload: &WorkloadId,
        answer: surge::Answer,
        or_else: &str,
    ) -> bool {
        if let Err(refusal) = &answer {
            let until = Instant::now() + PAUSE.1;
            self.memory.lock().refused.insert(workload.clone(), until);
            self.warn(
                job,
                Reason::RestartBlocked,
                &format!("{or_else}: {refusal}"),
            );
        }
        answer.is_ok()
    }

    async fn evict(
        &self,
        job: &Job,
        workload: &WorkloadId,
        size_before: usize,
    ) -> Result<(), CallError> {
        self.memory
            .lock()
            .note_going(workload, &job.pod, size_before);
        let answer = eviction::evict(&self.client, &job.pod).await;
        match answer.inspect_err(|_| self.count("failed"))? {
            Answer::Gone => {}
            Answer::Evicted => {
                self.count("evicted");
                tracing::info!(pod = %job.pod, restart_at = %job.restart_at, "evicted");
                self.inform(job, "Restarting", "evicted");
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

    fn inform(&self, job: &Job, reason: &str, what: &str) {
        let time = job.restart_at;
        let message = format!("{what}, since its volumes need a restart by {time:.0}");
        let event = Event::new(Kind::Normal, pod::reference(&job.pod), reason, message);
        self.recorder.record(event);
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
        if workload.replicas == 0 && workload.pods.iter().all(|it| it.released_from.is_none()) {
            workload.replicas = last.map_or(0, |last| last.size_before);
        }
        workload.refuses_writes = self.refused.contains_key(&id);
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
            Step::Surge(pod) => (
                pod,
                Action::Surge {
                    workload: id,
                    replica_set: pod.controller.clone(),
                },
            ),
            Step::GiveBack(pod) => (
                pod,
                Action::GiveBack {
                    workload: id,
                    replica_set: pod.controller.clone(),
                },
            ),
            Step::Wait(pod, obstacle) if is_late(pod, now) || pod.released_at.is_some() => {
                (pod, Action::Warn(obstacle.to_string()))
            }
            Step::Wait(..) | Step::Nothing => return None,
        };
        Some(Job {
            pod: pod.id.clone(),
            // One that was released has to go, even if its time has been called off since.
            restart_at: pod.restart_at.or(pod.released_at).unwrap_or(pod.created_at),
            action,
        })
    }

    fn note_going(&mut self, workload: &WorkloadId, pod: &PodId, size_before: usize) {
        let (pod, at) = (pod.clone(), Instant::now());
        self.last.insert(
            workload.clone(),
            Eviction {
                pod,
                size_before,
                at,
            },
        );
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
        self.refused.retain(|_, until| Instant::now() < *until);
    }
}

fn is_late(pod: &Pod, now: Timestamp) -> bool {
    pod.restart_at
        .is_some_and(|time| now.duration_since(time) > LATE)
}
