//! Writes Events in the background, without repeats, and fairly between namespaces.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::Time};
use keyrail_fair::{Budget, FairQueue, RateLimit, Reservation};
use keyrail_runtime::clock;
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{Event, Kind, recent::Recent};
use crate::{CallError, call};

const MAX_MESSAGE_BYTES: usize = 2048;
/// Marks the Events of a node, so that admission policies can pick them out cheaply.
const FROM_NODE: &str = "keyrail.dev/from-node";
const QUEUE: u64 = 4096;
/// Concurrent writes: in all, and for one namespace.
const AT_ONCE: (usize, usize) = (8, 4);
/// A node's rate limit for one namespace: the interval between Events, and the burst size.
const RATE: (Duration, u32) = (Duration::from_millis(100), 1000);
const RETRY_AFTER: Duration = Duration::from_secs(2);
const TRIES: usize = 3;

/// Writes Events in the name of one component. Its clones share their memory and limits.
///
/// A caller keeps no timer: it records a fault whenever it sees it.
#[derive(Clone)]
pub struct Recorder(Arc<Inner>);

struct Inner {
    client: Client,
    component: &'static str,
    node: Option<String>,
    recent: Mutex<Recent>,
    rate: RateLimit,
    queued: Budget,
    writes: FairQueue,
}

impl Recorder {
    /// `component` is shown as the Events' source.
    pub fn new(client: &Client, component: &'static str) -> Self {
        Self::speaking_for(None, client, component)
    }

    /// For a component that speaks for a node.
    pub fn on_node(client: &Client, component: &'static str, node: impl ToString) -> Self {
        Self::speaking_for(Some(node.to_string()), client, component)
    }

    fn speaking_for(node: Option<String>, client: &Client, component: &'static str) -> Self {
        Self(Arc::new(Inner {
            client: client.clone(),
            component,
            node,
            recent: Mutex::default(),
            rate: RateLimit::new(RATE.0, RATE.1),
            queued: Budget::new(QUEUE),
            writes: FairQueue::new(AT_ONCE.0, AT_ONCE.1),
        }))
    }

    /// The Events' source.
    pub fn component(&self) -> &'static str {
        self.0.component
    }

    /// Queues `event`, and never waits. False if it is a repeat, or its namespace is over its limit.
    pub fn record(&self, event: Event) -> bool {
        let (now, mut recent) = (Instant::now(), self.0.recent.lock());
        if recent.is_repeat(&event, now) {
            return false;
        }
        let Some(reservation) = self.0.reserve(&event) else {
            return false;
        };
        recent.note(&event, now);
        let inner = self.0.clone();
        tokio::spawn(async move {
            let _permits = (reservation, inner.writes.acquire(event.namespace()).await);
            if let Err(error) = inner.create_with_retries(&event).await {
                let (namespace, name) = (event.namespace(), event.about.name.as_deref());
                tracing::warn!(namespace, name, %error, "cannot write an Event");
                inner.recent.lock().note_failure(&event, Instant::now());
            }
        });
        true
    }

    /// Like [`Self::record`], for a caller that must know that the Event exists. The caller's own
    /// queue limits and retries it.
    pub async fn write(&self, event: &Event) -> Result<(), CallError> {
        if !self.is_repeat(event) {
            self.0.create(event, occasion(event)).await?;
            self.0.recent.lock().note(event, Instant::now());
        }
        Ok(())
    }

    /// Whether the same was written a short while ago.
    pub fn is_repeat(&self, event: &Event) -> bool {
        self.0.recent.lock().is_repeat(event, Instant::now())
    }

    /// Whether what `event` is about has had a [`Kind::Wait`] lately, and no recovery since.
    pub fn has_waited(&self, event: &Event) -> bool {
        self.0.recent.lock().has_waited(event)
    }
}

/// It goes into the Event's name, so that a retry adds nothing.
fn occasion(event: &Event) -> u64 {
    event.shared.unwrap_or_else(|| fastrand::u64(..))
}

impl Inner {
    fn reserve(&self, event: &Event) -> Option<Reservation> {
        let namespace = event.namespace();
        if self.node.is_some() {
            let reservation = self.queued.reserve(namespace, 1).ok();
            return reservation.filter(|_| self.rate.try_take(namespace, 1));
        }
        // A server may have to warn every Pod of a namespace, and offers each again until it has.
        // That must not crowd out what is said only once.
        let user = format!("{namespace} {}", event.reason);
        self.queued.reserve(&user, 1).ok()
    }

    async fn create_with_retries(&self, event: &Event) -> Result<(), CallError> {
        let occasion = occasion(event);
        for tries in 1.. {
            match self.create(event, occasion).await {
                // Our admission policy refuses a node's Event until its own watch has shown the Pod.
                Err(CallError::Status { code: 422, .. }) if tries < TRIES => {
                    sleep(RETRY_AFTER).await;
                }
                // The namespace is going or gone.
                Err(CallError::Status { code: 404, .. }) => break,
                Err(CallError::Status { code: 403, message })
                    if message.contains("being terminated") =>
                {
                    break;
                }
                written => return written,
            }
        }
        Ok(())
    }

    async fn create(&self, event: &Event, occasion: u64) -> Result<(), CallError> {
        let Event {
            about,
            reason,
            message,
            ..
        } = event;
        let mut content = DefaultHasher::new();
        (occasion, &about.uid, reason, message).hash(&mut content);
        let name = about.name.as_deref().unwrap_or_default();
        let stem = name[..name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
        let kind = match event.kind {
            Kind::Warning | Kind::Wait => "Warning",
            Kind::Normal | Kind::Recovery => "Normal",
        };
        let now = Some(Time(clock::now()));
        let object = core::Event {
            metadata: ObjectMeta {
                name: Some(format!("{stem}.{:016x}", content.finish())),
                annotations: (event.detail.clone())
                    .map(|it| [(super::DETAIL.to_owned(), it)].into()),
                labels: self
                    .node
                    .as_ref()
                    .map(|_| [(FROM_NODE.to_owned(), "true".to_owned())].into()),
                ..ObjectMeta::default()
            },
            involved_object: about.clone(),
            type_: Some(kind.to_owned()),
            reason: Some(reason.clone()),
            message: Some(message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned()),
            source: Some(core::EventSource {
                component: Some(self.component.to_owned()),
                host: self.node.clone(),
            }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..core::Event::default()
        };
        let events = Api::namespaced(self.client.clone(), event.namespace());
        match call(events.create(&PostParams::default(), &object)).await {
            Err(error) if !error.is_conflict() => Err(error),
            _ => Ok(()),
        }
    }
}
