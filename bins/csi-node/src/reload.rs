//! Sends a volume's reload signal to the containers that were running when its files were replaced.
//!
//! The swap is in the volume's record, and so is each signal once it is sent. A crash between the two
//! repeats a signal, and never loses one.

mod cgroup;
mod plan;
mod process;

use std::{collections::HashMap, fmt, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use keyrail_api::pod::{PodFacts, Run};
use keyrail_kube::{or_next_second, run_fair_work_queue};
use keyrail_node::{context::Context, kubelet::Target};
use keyrail_runtime::{Metrics, clock};
use keyrail_volume::{
    Notice, ObjectName, PodId, Reason, keys,
    options::{Reload, Signal},
};
use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family};

use self::{
    plan::{START_UP, Task},
    process::{Handling, MainProcess, ProcessError, ProcessId},
};
use crate::volumes::{Record, VolumeError, Volumes};

/// A container that has just ended is still shown as running, so early failures are no news.
const WARN_AFTER: SignedDuration = SignedDuration::from_secs(10);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Job {
    target: Target,
    pod: PodId,
    volume: ObjectName,
    swapped_at: Timestamp,
    container: String,
    task: Task,
    signal: Signal,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "send {} to container {} of Pod {}",
            self.signal, self.container, self.pod
        )
    }
}

#[derive(Debug, thiserror::Error)]
enum NotSent {
    #[error("it has only just started, and does not handle the signal yet")]
    Starting,
    #[error(transparent)]
    Process(#[from] ProcessError),
    #[error(transparent)]
    Record(#[from] VolumeError),
}

pub struct Reloader {
    context: Arc<Context>,
    /// The main process of each container that has had a signal, which saves a search of `/proc`.
    known: Mutex<HashMap<String, (PodId, ProcessId)>>,
    signals: Family<[(&'static str, &'static str); 1], Counter>,
}

/// The warning for a volume that asks for a signal which this install cannot send.
pub fn unavailable(sends_signals: bool, reload: Option<&Reload>) -> Option<Notice> {
    reload.filter(|_| !sends_signals).map(|_| {
        let fix = "ask an administrator to add Keyrail's component `reload`";
        let message = format_args!(
            "option {} has no effect, since csi-node sends no signals: {fix}",
            keys::RELOAD_SIGNAL
        );
        Notice::new(Reason::ReloadUnavailable, message)
    })
}

impl Reloader {
    pub fn new(context: Arc<Context>, metrics: &Metrics) -> Self {
        Self {
            context,
            known: Mutex::default(),
            signals: metrics.add(
                "reload_signals",
                "Attempts to send a reload signal, by outcome",
                Family::default(),
            ),
        }
    }

    pub async fn run(&self, volumes: &Arc<Volumes>) {
        let mut changes = volumes.changes();
        let changed = async || or_next_second(changes.changed()).await;
        let perform = async |job: &Job| match &job.task {
            Task::Send(run) => self.signal(volumes, job, run).await,
            Task::NoteDeath => self.note_death(volumes, job).await,
        };
        run_fair_work_queue(
            || self.due(volumes),
            |job| job.pod.namespace.as_str(),
            changed,
            perform,
        )
        .await;
    }

    fn due(&self, volumes: &Volumes) -> Vec<Job> {
        let pods = &self.context.pods;
        let is_running = |id: &String, pod: &PodFacts| {
            pod.containers
                .iter()
                .flat_map(|it| &it.run)
                .any(|run| run.id == *id)
        };
        self.known
            .lock()
            .retain(|id, (pod, _)| pods.cached(pod).is_some_and(|pod| is_running(id, &pod)));
        let mut jobs = Vec::new();
        for record in volumes.records() {
            let Some((swap, pod)) = record.swap.as_ref().zip(pods.cached(&record.pod)) else {
                continue;
            };
            // Most volumes ask for none.
            let Some(reload) = pod.reload(&record.volume) else {
                continue;
            };
            let tasks = plan::tasks(&record, &pod, &reload, clock::now());
            jobs.extend(tasks.map(|(container, task)| Job {
                target: record.target.clone(),
                pod: record.pod.clone(),
                volume: record.volume.clone(),
                swapped_at: swap.at,
                container: container.name.clone(),
                task,
                signal: reload.signal,
            }));
        }
        jobs
    }

    async fn note_death(&self, volumes: &Arc<Volumes>, job: &Job) -> Result<(), NotSent> {
        self.count("killed");
        let fix = format!(
            "name only the containers that reload in {}",
            keys::RELOAD_CONTAINER
        );
        let what = format_args!(
            "ended after {}, and gets no further signal: {fix}",
            job.signal
        );
        self.warn(job, Reason::ReloadKilled, what);
        let container = job.container.clone();
        let note = move |record: &mut Record| {
            if let Some(swap) = &mut record.swap {
                swap.killed.insert(container);
            }
        };
        Ok(volumes.handle(&job.target).amend(note).await?)
    }

    async fn signal(&self, volumes: &Arc<Volumes>, job: &Job, run: &Run) -> Result<(), NotSent> {
        let sent_at = clock::now();
        let is_ignored = match self.send(job, run).await {
            Ok(handling) => handling == Handling::Unhandled,
            Err(NotSent::Starting) => return Err(NotSent::Starting),
            Err(cause) => {
                self.count("failed");
                if clock::now().duration_since(job.swapped_at) > WARN_AFTER {
                    self.warn(
                        job,
                        Reason::ReloadFailed,
                        format_args!("cannot be sent {}: {cause}", job.signal),
                    );
                }
                return Err(cause);
            }
        };
        self.count(if is_ignored { "ignored" } else { "sent" });
        if is_ignored {
            let fix = format!(
                "if it is a shell, start the program with `exec`. Or leave it out of {}",
                keys::RELOAD_CONTAINER
            );
            self.warn(
                job,
                Reason::ReloadIgnored,
                format_args!(
                    "has a main process that does not handle {}: {fix}",
                    job.signal
                ),
            );
        }
        let (swapped_at, container) = (job.swapped_at, job.container.clone());
        let note = move |record: &mut Record| {
            let Some(swap) = &mut record.swap else {
                return;
            };
            swap.sent_at
                .extend((!is_ignored).then(|| (container.clone(), sent_at)));
            if swap.at == swapped_at {
                swap.ignored_by
                    .extend(is_ignored.then(|| container.clone()));
                swap.signalled.insert(container);
            }
        };
        Ok(volumes.handle(&job.target).amend(note).await?)
    }

    /// A process with no handler is sent nothing, since the signal would end it or be lost.
    async fn send(&self, job: &Job, run: &Run) -> Result<Handling, NotSent> {
        let known = self.known.lock().get(&run.id).map(|(_, process)| *process);
        let Job {
            pod,
            container,
            signal,
            ..
        } = job.clone();
        let id = run.id.clone();
        let find = move || {
            let wanted = cgroup::Wanted {
                pod_uid: pod.uid.as_str(),
                name: &container,
                id: &id,
            };
            let main = MainProcess::find(&wanted, known)?;
            Ok::<_, ProcessError>((main.handling(signal)?, main))
        };
        let found = clock::blocking(find).await;
        let (handling, main) =
            found.map_err(|stopping| ProcessError::Signal(stopping.into()))??;
        self.known
            .lock()
            .insert(run.id.clone(), (job.pod.clone(), main.id()));
        if handling != Handling::Handled && clock::now().duration_since(run.started_at) < START_UP {
            return Err(NotSent::Starting);
        }
        if handling == Handling::Unhandled {
            return Ok(handling);
        }
        main.send(signal)?;
        tracing::info!(pod = %job.pod, volume = %job.volume, container = job.container, %signal, "signalled");
        Ok(handling)
    }

    fn warn(&self, job: &Job, reason: Reason, what: fmt::Arguments<'_>) {
        let notice = Notice::new(reason, format_args!("container {} {what}", job.container));
        self.context.events.warn(&job.pod, &job.volume, &notice);
    }

    fn count(&self, outcome: &'static str) {
        self.signals.get_or_create(&[("outcome", outcome)]).inc();
    }
}
