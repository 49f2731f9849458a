//! Warning Events.
//!
//! kube's recorder folds Events that differ only in their message, which would hide a changed
//! cause.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use keyrail_runtime::clock;
use parking_lot::Mutex;
use tokio::time::Instant;

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};

use crate::{CallError, call};

const MAX_MESSAGE_BYTES: usize = 2048;
/// Marks the Events of a node, so that admission policies can pick them out cheaply.
const FROM_NODE: &str = "keyrail.dev/from-node";

/// Writes Events in the name of one component.
#[derive(Clone)]
pub struct Reporter {
    /// The client that creates the Events.
    pub client: Client,
    /// The binary's name, shown as the Event's source.
    pub component: &'static str,
    /// The node, for a component that speaks for one.
    pub node: Option<String>,
}

impl Reporter {
    /// For a component that speaks for no node.
    pub fn new(client: &Client, component: &'static str) -> Self {
        Self {
            client: client.clone(),
            component,
            node: None,
        }
    }

    /// Records a warning. Its name follows from its content, so a repeat adds nothing.
    pub async fn warn(
        &self,
        about: &ObjectReference,
        reason: &str,
        message: &str,
    ) -> Result<(), CallError> {
        self.warn_on(0, about, reason, message).await
    }

    /// Like [`Self::warn`], but a repeat with another `occasion` is a new Event.
    pub async fn warn_on(
        &self,
        occasion: u64,
        about: &ObjectReference,
        reason: &str,
        message: &str,
    ) -> Result<(), CallError> {
        self.record("Warning", occasion, about, reason, message)
            .await
    }

    /// Like [`Self::warn`], for something that is as it should be.
    pub async fn inform(
        &self,
        about: &ObjectReference,
        reason: &str,
        message: &str,
    ) -> Result<(), CallError> {
        self.inform_on(0, about, reason, message).await
    }

    /// Like [`Self::inform`], but a repeat with another `occasion` is a new Event.
    pub async fn inform_on(
        &self,
        occasion: u64,
        about: &ObjectReference,
        reason: &str,
        message: &str,
    ) -> Result<(), CallError> {
        self.record("Normal", occasion, about, reason, message)
            .await
    }

    async fn record(
        &self,
        kind: &str,
        occasion: u64,
        about: &ObjectReference,
        reason: &str,
        message: &str,
    ) -> Result<(), CallError> {
        let mut content = DefaultHasher::new();
        (occasion, &about.uid, reason, message).hash(&mut content);
        let name = about.name.as_deref().unwrap_or_default();
        let stem = name[..name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
        let now = Some(Time(clock::now()));
        let event = Event {
            metadata: ObjectMeta {
                name: Some(format!("{stem}.{:016x}", content.finish())),
                labels: self
                    .node
                    .as_ref()
                    .map(|_| [(FROM_NODE.to_owned(), "true".to_owned())].into()),
                ..ObjectMeta::default()
            },
            involved_object: about.clone(),
            type_: Some(kind.to_owned()),
            reason: Some(reason.to_owned()),
            message: Some(message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned()),
            source: Some(EventSource {
                component: Some(self.component.to_owned()),
                host: self.node.clone(),
            }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        };
        let events = Api::namespaced(
            self.client.clone(),
            about.namespace.as_deref().unwrap_or("default"),
        );
        match call(events.create(&PostParams::default(), &event)).await {
            Err(error) if !error.is_conflict() => Err(error),
            _ => Ok(()),
        }
    }
}

/// When a lasting fault was last reported as an Event. All values compare equal, so a work queue's
/// job can hold one without becoming a different job.
#[derive(Default)]
pub struct LastReported(Mutex<Option<Instant>>);

impl LastReported {
    /// Well within the hour for which Events are kept by default.
    const LASTS: Duration = Duration::from_secs(20 * 60);

    /// Records that the Event has just been written.
    pub fn note(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    /// Whether the Event was written so recently that it need not be repeated yet.
    pub fn is_recent(&self) -> bool {
        self.0
            .lock()
            .is_some_and(|told| told.elapsed() < Self::LASTS)
    }
}

impl PartialEq for LastReported {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for LastReported {}

impl Hash for LastReported {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}
