//! Sends a volume's reload signal to the containers that were running when its files were replaced.
//!
//! The swap is in the volume's record, and so is each signal once it is sent. A crash between the two
//! repeats a signal, and never loses one.

mod cgroup;
mod process;

use std::{collections::HashMap, fmt, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use keyrail_api::pod::{Container, PodFacts, Run};
use keyrail_kube::{or_next_second, run_fair_work_queue};
use keyrail_node::{context::Context, kubelet::Target};
use keyrail_runtime::{Metrics, clock};
use keyrail_volume::{
    Notice, ObjectName, PodId, Reason, keys,
    options::{Reload, Signal},
};
use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family};

use self::process::{Handling, MainProcess, ProcessError, ProcessId};
use crate::volumes::{Record, VolumeError, Volumes};

/// How long a program may take to set up its handler. Before that, a signal is lost or ends it.
const START_UP: SignedDuration = SignedDuration::from_secs(30);
/// More than the work queue's longest pause.
const LAST_RETRY: SignedDuration = SignedDuration::from_secs(20);
/// A container that has just ended is still shown as running, so early failures are no news.
const WARN_AFTER: SignedDuration = SignedDuration::from_secs(10);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Job {
    target: Target,
    pod: PodId,
    volume: ObjectName,
    swapped_at: Timestamp,
    container: String,
    run: Run,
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

/// Set if the volume's files are new, and a container that asks for a signal has not reloaded them.
pub fn trouble(record: &Record, pod: &PodFacts, now: Timestamp) -> Option<Notice> {
    let swap = record.swap.as_ref()?;
    let is_late = now.duration_since(swap.at) > START_UP + LAST_RETRY;
    let untold = untold(record, pod)
        .pop()
        .filter(|_| is_late)
        .map(|(container, ..)| container);
    let has_ignored = |it: &&Container| {
        swap.ignored_by.contains(&it.name) && it.running_since_before(swap.at).is_some()
    };
    let name = &untold.or(pod.containers.iter().find(has_ignored))?.name;
    let fix = "see the Pod's other Events, or restart it";
    Some(Notice::new(
        Reason::ReloadFailed,
        format_args!("container {name} has not reloaded its files since they were renewed: {fix}"),
    ))
}

/// The running containers that have not been told of the volume's last swap.
fn untold<'a>(record: &'a Record, pod: &'a PodFacts) -> Vec<(&'a Container, &'a Run, Signal)> {
    let Some(swap) = record.swap.as_ref().filter(|_| record.is_whole()) else {
        return Vec::new();
    };
    let Some(reload) = pod.reload(&record.volume) else {
        return Vec::new();
    };
    pod.containers
        .iter()
        .filter(|it| !swap.signalled.contains(&it.name) && it.is_signalled(&record.volume, &reload))
        .filter_map(|it| Some((it, it.running_since_before(swap.at)?, reload.signal)))
        .collect()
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
        let perform = async |job: &Job| self.perform(volumes, job).await;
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
            jobs.extend(
                untold(&record, &pod)
                    .into_iter()
                    .map(|(container, run, signal)| Job {
                        target: record.target.clone(),
                        pod: record.pod.clone(),
                        volume: record.volume.clone(),
                        swapped_at: swap.at,
                        container: container.name.clone(),
                        run: run.clone(),
                        signal,
                    }),
            );
        }
        jobs
    }

    async fn perform(&self, volumes: &Arc<Volumes>, job: &Job) -> Result<(), NotSent> {
        let is_ignored = match self.send(job).await {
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
            let fix = "if it is a shell, start the program with `exec`";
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
            if let Some(swap) = record.swap.as_mut().filter(|swap| swap.at == swapped_at) {
                swap.ignored_by
                    .extend(is_ignored.then(|| container.clone()));
                swap.signalled.insert(container);
            }
        };
        Ok(volumes.handle(&job.target).amend(note).await?)
    }

    async fn send(&self, job: &Job) -> Result<Handling, NotSent> {
        let known = self
            .known
            .lock()
            .get(&job.run.id)
            .map(|(_, process)| *process);
        let Job {
            pod,
            container,
            run,
            signal,
            ..
        } = job.clone();
        let find = move || {
            let wanted = cgroup::Wanted {
                pod_uid: pod.uid.as_str(),
                name: &container,
                id: &run.id,
            };
            let main = MainProcess::find(&wanted, known)?;
            Ok::<_, ProcessError>((main.handling(signal)?, main))
        };
        let found = clock::blocking(find).await;
        let (handling, main) =
            found.map_err(|stopping| ProcessError::Signal(stopping.into()))??;
        self.known
            .lock()
            .insert(job.run.id.clone(), (job.pod.clone(), main.id()));
        if handling != Handling::Handled
            && clock::now().duration_since(job.run.started_at) < START_UP
        {
            return Err(NotSent::Starting);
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
