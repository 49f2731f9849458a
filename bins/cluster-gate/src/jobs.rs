//! Every write about a gated object.

use std::{
    collections::HashMap,
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use keyrail_api::gate::{
    Blocked, CreationGate, CreationGateStatus, HELD_LABEL, PROMPTED_ANNOTATION,
};
use keyrail_kube::{CallError, call, event::Reporter};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    pods::{self, Explanation},
    postgres, status,
    subject::About,
};

/// Events are kept for an hour by default, and a lasting fault should always have one.
const TELL_EVERY: Duration = Duration::from_secs(20 * 60);

#[derive(Debug, Hash)]
pub enum Job {
    Release(About),
    Explain(Explanation),
    Tell(Tell),
    /// Labels a `postgresql` as waiting, so that its prompt survives a restart. An annotation would
    /// send its operator into another ten-minute wait.
    /// With whether the cluster has run.
    Mark(About, bool),
    Prompt {
        cluster: About,
        resource_version: String,
    },
    Status {
        policy: String,
        resource_version: String,
        status: CreationGateStatus,
    },
    /// An attempt at creation, which only the instance that answered it knows of.
    Note {
        policy: String,
        attempt: Blocked,
    },
}

#[derive(Debug, Hash)]
pub struct Tell {
    pub about: About,
    pub reason: &'static str,
    pub message: String,
    pub occasion: u64,
}

impl Tell {
    pub fn new(about: About, reason: &'static str, message: String) -> Self {
        Self {
            about,
            reason,
            message,
            occasion: 0,
        }
    }
}

pub fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A job that is cheap to copy and compare, which happens to a whole backlog after each write.
#[derive(Clone)]
pub struct Ticket(u64, Arc<Job>);

impl From<Job> for Ticket {
    fn from(job: Job) -> Self {
        Self(digest(&job), Arc::new(job))
    }
}

impl PartialEq for Ticket {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Eq for Ticket {}

impl Hash for Ticket {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.hash(hasher);
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verb, about) = match &*self.1 {
            Job::Release(pod) => ("release", pod),
            Job::Explain(it) => ("set the condition of", &it.pod),
            Job::Tell(it) => ("write an Event on", &it.about),
            Job::Mark(cluster, _) => ("label", cluster),
            Job::Prompt { cluster, .. } => ("prompt the operator of", cluster),
            Job::Status { policy, .. } | Job::Note { policy, .. } => {
                return write!(f, "write the status of CreationGate {policy}");
            }
        };
        write!(
            f,
            "{verb} {} {}/{}",
            about.kind, about.namespace, about.name
        )
    }
}

pub struct Writer {
    reporter: Reporter,
    told: Mutex<HashMap<u64, Instant>>,
}

impl Writer {
    pub fn new(client: Client) -> Self {
        Self {
            reporter: Reporter {
                client,
                component: crate::NAME,
                node: None,
            },
            told: Mutex::default(),
        }
    }

    /// Whether this is an Event that was written lately.
    pub fn has_told(&self, ticket: &Ticket) -> bool {
        self.told
            .lock()
            .get(&ticket.0)
            .is_some_and(|when| when.elapsed() < TELL_EVERY)
    }

    pub async fn say(&self, tell: &Tell) -> Result<(), CallError> {
        self.reporter
            .warn_on(
                tell.occasion,
                &tell.about.reference(),
                tell.reason,
                &tell.message,
            )
            .await
    }

    pub async fn perform(&self, ticket: &Ticket) -> Result<(), CallError> {
        let (client, job) = (&self.reporter.client, &*ticket.1);
        let outcome = match job {
            Job::Release(pod) => {
                pods::release(client, pod, "NeedsMet", "all that it needs exists").await
            }
            Job::Explain(explanation) => explanation.write(client).await,
            Job::Tell(tell) => self.say(tell).await.map(|()| self.remember(ticket)),
            Job::Mark(cluster, has_run) => {
                let value = if *has_run {
                    "true"
                } else {
                    postgres::NEVER_RAN
                };
                self.patch(
                    cluster,
                    json!({"uid": cluster.uid, "labels": {HELD_LABEL: value}}),
                )
                .await
            }
            Job::Prompt {
                cluster,
                resource_version,
            } => {
                let now = json!({PROMPTED_ANNOTATION: Timestamp::now()});
                let metadata = json!({"resourceVersion": resource_version, "labels": {HELD_LABEL: null}, "annotations": now});
                self.patch(cluster, metadata).await
            }
            Job::Status {
                policy,
                resource_version,
                status,
            } => {
                self.write_status(policy, resource_version, status.clone())
                    .await
            }
            Job::Note { policy, attempt } => self.note(policy, attempt).await,
        };
        // A job that names a version is followed by one for the newer version, if it is still due.
        let names_version = matches!(
            job,
            Job::Explain(_) | Job::Prompt { .. } | Job::Status { .. }
        );
        match outcome {
            Err(error) if error.is_not_found() || (names_version && error.is_conflict()) => Ok(()),
            Ok(()) if matches!(job, Job::Release(_) | Job::Prompt { .. }) => {
                tracing::info!("done: {ticket}");
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn remember(&self, ticket: &Ticket) {
        let mut told = self.told.lock();
        if told.len() == told.capacity() {
            told.retain(|_, when| when.elapsed() < TELL_EVERY);
        }
        told.insert(ticket.0, Instant::now());
    }

    async fn patch(&self, cluster: &About, metadata: Value) -> Result<(), CallError> {
        let api = postgres::clusters(&self.reporter.client, &cluster.namespace);
        let patch = Patch::Merge(json!({"metadata": metadata}));
        call(api.patch_metadata(&cluster.name, &PatchParams::default(), &patch))
            .await
            .map(drop)
    }

    fn policies(&self) -> Api<CreationGate> {
        Api::all(self.reporter.client.clone())
    }

    async fn note(&self, policy: &str, attempt: &Blocked) -> Result<(), CallError> {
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
