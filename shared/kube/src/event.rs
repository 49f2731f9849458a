//! Warning Events.
//!
//! kube's recorder folds Events that differ only in their message, which would hide a changed cause.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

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

#[derive(Clone)]
pub struct Reporter {
    pub client: Client,
    pub component: &'static str,
    /// The node, for a component that speaks for one.
    pub node: Option<String>,
}

impl Reporter {
    /// Records a warning. Its name follows from its content, so a repeat adds nothing.
    pub async fn warn(
        &self,
        about: &ObjectReference,
        reason: &str,
        message: &str,
    ) -> Result<(), CallError> {
        self.warn_on(0, about, reason, message).await
    }

    /// The same, but a repeat on another `occasion` is a new Event.
    pub async fn warn_on(
        &self,
        occasion: u64,
        about: &ObjectReference,
        reason: &str,
        message: &str,
    ) -> Result<(), CallError> {
        let mut content = DefaultHasher::new();
        (occasion, &about.uid, reason, message).hash(&mut content);
        let name = about.name.as_deref().unwrap_or_default();
        let stem = name[..name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
        let now = Some(Time(jiff::Timestamp::now()));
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
            type_: Some("Warning".to_owned()),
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

/// When a lasting fault was last made an Event. It plays no part in comparing the job that holds it.
#[derive(Default)]
pub struct Told(Mutex<Option<Instant>>);

impl Told {
    /// Events are kept for an hour by default.
    const LASTS: Duration = Duration::from_secs(20 * 60);

    pub fn note(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    pub fn is_recent(&self) -> bool {
        self.0
            .lock()
            .is_some_and(|told| told.elapsed() < Self::LASTS)
    }
}

impl PartialEq for Told {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Told {}

impl Hash for Told {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}
