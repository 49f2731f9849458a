//! The writes to the API server that the webhooks and the controller queue.

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use jiff::Timestamp;
use keyrail_api::gate::{Blocked, CreationGate, CreationGateStatus, HELD_LABEL};
use keyrail_kube::{
    CallError, call,
    event::{Event, Recorder},
};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use crate::{
    owners,
    pods::{self, HeldCondition},
    postgres::{self, Mark, Step, Update},
    status,
    subject::ObjectId,
};

#[derive(Debug, Hash)]
pub enum Job {
    /// Removes the scheduling gate from a Pod.
    Release(ObjectId),
    SetCondition(HeldCondition),
    Warn(WarningEvent),
    /// Writes the Event on an owner, and also on the Deployment or CronJob behind it.
    WarnOwner(WarningEvent),
    /// Labels a `postgresql` whose StatefulSet was refused, whatever its resourceVersion.
    Mark(ObjectId, Mark),
    /// Takes a `postgresql` to its next [`Step`].
    Advance(ObjectId, Update),
    Status {
        policy: String,
        resource_version: String,
        status: CreationGateStatus,
    },
    /// Adds an attempted creation to a CreationGate's status. Only the replica that answered the
    /// admission call knows of it.
    RecordAttempt {
        policy: String,
        attempt: Blocked,
    },
}

#[derive(Debug, Hash)]
pub struct WarningEvent {
    pub id: ObjectId,
    pub reason: &'static str,
    pub message: String,
    /// Tells apart Events that are otherwise the same, so that they are not merged.
    pub occasion: u64,
}

impl WarningEvent {
    pub fn new(id: ObjectId, reason: &'static str, message: String) -> Self {
        Self {
            id,
            reason,
            message,
            occasion: 0,
        }
    }

    /// Every replica answers admission calls, and so may say the same. One owner may have any number
    /// of messages, and none ends another, so each is a part of its own.
    fn event(&self) -> Event {
        Event::warning(self.id.reference(), self.reason, &self.message)
            .of_part(&self.message)
            .shared(self.occasion)
    }
}

pub fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A job with its hash. The work queue copies and compares the whole backlog after each write, so
/// both must be cheap.
#[derive(Clone)]
pub struct QueuedJob(u64, Arc<Job>);

impl From<Job> for QueuedJob {
    fn from(job: Job) -> Self {
        Self(digest(&job), Arc::new(job))
    }
}

impl QueuedJob {
    /// The namespace that the fair queue charges for this job.
    pub fn namespace(&self) -> &str {
        match &*self.1 {
            Job::Release(id) | Job::Mark(id, _) | Job::Advance(id, _) => &id.namespace,
            Job::SetCondition(it) => &it.pod.namespace,
            Job::Warn(it) | Job::WarnOwner(it) => &it.id.namespace,
            Job::RecordAttempt { attempt, .. } => &attempt.namespace,
            Job::Status { .. } => "",
        }
    }
}

impl PartialEq for QueuedJob {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Eq for QueuedJob {}

impl Hash for QueuedJob {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.hash(hasher);
    }
}

impl fmt::Display for QueuedJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verb, id) = match &*self.1 {
            Job::Release(pod) => ("release", pod),
            Job::SetCondition(it) => ("set the condition of", &it.pod),
            Job::Warn(it) | Job::WarnOwner(it) => ("write an Event on", &it.id),
            Job::Mark(cluster, _) => ("label", cluster),
            Job::Advance(cluster, update) => match update.step {
                Step::Mark(_) => ("label", cluster),
                Step::Hold(_) => ("hold", cluster),
                Step::Prompt(_) => ("prompt the operator of", cluster),
            },
            Job::Status { policy, .. } | Job::RecordAttempt { policy, .. } => {
                return write!(f, "write the status of CreationGate {policy}");
            }
        };
        write!(f, "{verb} {} {}/{}", id.kind, id.namespace, id.name)
    }
}

pub struct Writer {
    client: Client,
    recorder: Recorder,
}

impl Writer {
    pub fn new(client: Client, recorder: Recorder) -> Self {
        Self { client, recorder }
    }

    /// Whether this job is an Event that was written recently.
    pub fn was_reported(&self, queued: &QueuedJob) -> bool {
        match &*queued.1 {
            Job::Warn(it) | Job::WarnOwner(it) => self.recorder.is_repeat(&it.event()),
            _ => false,
        }
    }

    pub async fn write_event(&self, warning: &WarningEvent) -> Result<(), CallError> {
        self.recorder.write(&warning.event()).await
    }

    pub async fn perform(&self, queued: &QueuedJob) -> Result<(), CallError> {
        let client = &self.client;
        let job = &*queued.1;
        let outcome = match job {
            Job::Release(pod) => {
                pods::release(client, pod, "NeedsMet", "all that it needs exists").await
            }
            Job::SetCondition(condition) => condition.write(client).await,
            Job::Warn(event) => self.write_event(event).await,
            Job::WarnOwner(_) if self.was_reported(queued) => Ok(()),
            Job::WarnOwner(event) => self.warn_owner(event).await,
            Job::Mark(cluster, mark) => {
                let metadata = json!({"uid": cluster.uid, "labels": {HELD_LABEL: mark.label()}});
                postgres::patch(client, cluster, json!({"metadata": metadata})).await
            }
            Job::Advance(cluster, update) => postgres::patch(client, cluster, update.patch()).await,
            Job::Status {
                policy,
                resource_version,
                status,
            } => {
                self.write_status(policy, resource_version, status.clone())
                    .await
            }
            Job::RecordAttempt { policy, attempt } => self.record_attempt(policy, attempt).await,
        };
        // A conflict on a resourceVersion precondition needs no retry: the next reconcile queues a
        // job for the newer version, if one is still needed.
        let has_precondition = matches!(
            job,
            Job::SetCondition(_) | Job::Advance(..) | Job::Status { .. }
        );
        match outcome {
            Err(error) if error.is_not_found() || (has_precondition && error.is_conflict()) => {
                Ok(())
            }
            Ok(()) if matches!(job, Job::Release(_) | Job::Advance(..)) => {
                tracing::info!("done: {queued}");
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// An Event's name follows from its content, so all Jobs of a CronJob make one Event on it.
    async fn warn_owner(&self, event: &WarningEvent) -> Result<(), CallError> {
        if let Some(workload) = owners::workload_behind(&self.client, &event.id).await? {
            let same = WarningEvent::new(workload, event.reason, event.message.clone());
            match self.write_event(&same).await {
                Err(error) if error.is_outage() => return Err(error),
                Err(error) => tracing::warn!(%error, "cannot write an Event on a workload"),
                Ok(()) => {}
            }
        }
        // Last, since this Event marks the job as done.
        self.write_event(event).await
    }

    fn policies(&self) -> Api<CreationGate> {
        Api::all(self.client.clone())
    }

    async fn record_attempt(&self, policy: &str, attempt: &Blocked) -> Result<(), CallError> {
        let mut current = call(self.policies().get_status(policy)).await?;
        match status::with_attempt(
            &current.status.take().unwrap_or_default(),
            attempt,
            Timestamp::now(),
        ) {
            Some(status) => {
                self.write_status(
                    policy,
                    &current.resource_version().unwrap_or_default(),
                    status,
                )
                .await
            }
            None => Ok(()),
        }
    }

    async fn write_status(
        &self,
        policy: &str,
        version: &str,
        mut status: CreationGateStatus,
    ) -> Result<(), CallError> {
        status
            .conditions
            .iter_mut()
            .for_each(|condition| condition.stamp(Timestamp::now()));
        let patch =
            Patch::Merge(json!({"metadata": {"resourceVersion": version}, "status": status}));
        call(
            self.policies()
                .patch_status(policy, &PatchParams::default(), &patch),
        )
        .await
        .map(drop)
    }
}
