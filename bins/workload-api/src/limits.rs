//! What a Pod, and a namespace, may make this node hold or do through its sockets. The numbers are
//! in `docs/budgets.md`.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use keyrail_fair::{Budget, RateLimit, Reservation};
use keyrail_volume::{ObjectName, PodId, Uid};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const CONNECTIONS: usize = 32;
/// Streams count for as long as they are open.
pub const CALLS: usize = 64;
/// New tokens a second, and the burst size.
const POD_TOKENS: (u32, u32) = (10, 100);
const NAMESPACE_TOKENS: (u32, u32) = (50, 500);
/// The time between Events about wrong calls, and the burst size.
const POD_EVENTS: (Duration, u32) = (Duration::from_secs(60), 30);
/// A namespace's units of work a second, and the burst size. A small call takes about six.
const WORK: (u32, u32) = (10_000, 40_000);

/// For all namespaces together. The container's limit is 256 MiB more.
const MEMORY: u64 = 768 << 20;
/// The most that a connection's buffers and windows take.
const CONNECTION_BYTES: u64 = 192 << 10;
/// The same for a call, beside its request.
const CALL_BYTES: u64 = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Exceeded {
    #[error(
        "the Pod has {CONNECTIONS} connections open, which is the most: share one client, or close those that are done"
    )]
    Connections,
    #[error(
        "the Pod has {CALLS} calls and streams open, which is the most: share one source, or close those that are done"
    )]
    Calls,
    #[error("the Pod asks for more than {} new tokens a second: ask for fewer different audiences", POD_TOKENS.0)]
    PodTokens,
    #[error("the namespace asks for more than {} new tokens a second on this node: ask for fewer different audiences", NAMESPACE_TOKENS.0)]
    NamespaceTokens,
    #[error(
        "the namespace holds its whole share of this node's connections and streams: close some"
    )]
    Memory,
}

pub struct Limits {
    pods: Mutex<HashMap<Uid, Weak<PodLimits>>>,
    shared: Arc<Shared>,
}

struct Shared {
    memory: Budget,
    work: RateLimit,
    pod_events: RateLimit,
    pod_tokens: RateLimit,
    namespace_tokens: RateLimit,
}

/// What all sockets of one Pod count against.
pub struct PodLimits {
    pod: PodId,
    connections: Arc<Semaphore>,
    calls: Arc<Semaphore>,
    shared: Arc<Shared>,
}

/// Counts a connection or a call until it is dropped.
pub struct Permit {
    _of_pod: OwnedSemaphorePermit,
    _of_namespace: Reservation,
}

impl Default for Limits {
    fn default() -> Self {
        let rate =
            |(each_second, burst)| RateLimit::new(Duration::from_secs(1) / each_second, burst);
        Self {
            pods: Mutex::default(),
            shared: Arc::new(Shared {
                memory: Budget::new(MEMORY),
                work: rate(WORK),
                pod_events: RateLimit::new(POD_EVENTS.0, POD_EVENTS.1),
                pod_tokens: rate(POD_TOKENS),
                namespace_tokens: rate(NAMESPACE_TOKENS),
            }),
        }
    }
}

impl Limits {
    pub fn of(&self, pod: &PodId) -> Arc<PodLimits> {
        let mut pods = self.pods.lock();
        if let Some(limits) = pods.get(&pod.uid).and_then(Weak::upgrade) {
            return limits;
        }
        pods.retain(|_, limits| limits.strong_count() > 0);
        let limits = Arc::new(PodLimits {
            pod: pod.clone(),
            connections: Arc::new(Semaphore::new(CONNECTIONS)),
            calls: Arc::new(Semaphore::new(CALLS)),
            shared: self.shared.clone(),
        });
        pods.insert(pod.uid.clone(), Arc::downgrade(&limits));
        limits
    }
}

impl PodLimits {
    pub fn admit_connection(&self) -> Result<Permit, Exceeded> {
        self.admit(&self.connections, Exceeded::Connections, CONNECTION_BYTES)
    }

    /// For a call whose request may have `longest_request` bytes.
    pub fn admit_call(&self, longest_request: usize) -> Result<Permit, Exceeded> {
        self.admit(
            &self.calls,
            Exceeded::Calls,
            CALL_BYTES + longest_request as u64,
        )
    }

    /// For a token that the issuer has to sign.
    pub fn admit_token(&self) -> Result<(), Exceeded> {
        // The Pod's first, so that a Pod over its own limit takes nothing from its neighbours.
        if !self.shared.pod_tokens.try_take(self.pod.uid.as_str(), 1) {
            return Err(Exceeded::PodTokens);
        }
        let is_admitted = self
            .shared
            .namespace_tokens
            .try_take(self.namespace().as_str(), 1);
        is_admitted.then_some(()).ok_or(Exceeded::NamespaceTokens)
    }

    /// For a part of an answer that is yet to be sent, with the buffer and stream that it keeps.
    pub fn reserve_answer(&self, bytes: usize) -> Result<Reservation, Exceeded> {
        self.reserve(CALL_BYTES + bytes as u64)
    }

    /// For an Event that quotes the caller, who could make each one new.
    pub fn admit_event(&self) -> bool {
        self.shared.pod_events.try_take(self.pod.uid.as_str(), 1)
    }

    pub fn reserve(&self, bytes: u64) -> Result<Reservation, Exceeded> {
        let reserved = self.shared.memory.reserve(self.namespace().as_str(), bytes);
        reserved.or(Err(Exceeded::Memory))
    }

    /// Waits while the namespace has had more than its share of the process's time.
    pub async fn pace(self: Arc<Self>, units: u32) {
        self.shared
            .work
            .pace(self.namespace().as_str(), units)
            .await;
    }

    fn admit(
        &self,
        slots: &Arc<Semaphore>,
        full: Exceeded,
        bytes: u64,
    ) -> Result<Permit, Exceeded> {
        Ok(Permit {
            _of_pod: slots.clone().try_acquire_owned().or(Err(full))?,
            _of_namespace: self.reserve(bytes)?,
        })
    }

    fn namespace(&self) -> &ObjectName {
        &self.pod.namespace
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;

    use serde_json::json;

    use super::*;

    fn of(limits: &Limits, namespace: &str, uid: usize) -> Arc<PodLimits> {
        let pod = json!({"namespace": namespace, "name": "web", "uid": uid.to_string()});
        limits.of(&serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn all_sockets_of_a_pod_share_its_limits_and_get_back_what_ends() {
        let limits = Limits::default();
        let (one, other) = (of(&limits, "shop", 1), of(&limits, "shop", 1));
        let mut held = Vec::from_iter(from_fn(|| one.admit_connection().ok()));
        assert_eq!(held.len(), CONNECTIONS);
        assert_eq!(other.admit_connection().err(), Some(Exceeded::Connections));
        assert!(of(&limits, "shop", 2).admit_connection().is_ok());
        held.pop();
        assert!(other.admit_connection().is_ok());
    }

    #[test]
    fn a_namespace_of_greedy_pods_leaves_room_for_another() {
        let limits = Limits::default();
        let pods = Vec::from_iter((0..250).map(|uid| of(&limits, "greedy", uid)));
        let held = pods
            .iter()
            .flat_map(|pod| from_fn(|| pod.admit_connection().ok()));
        let _held = Vec::from_iter(held);
        assert_eq!(pods[249].admit_connection().err(), Some(Exceeded::Memory));
        assert!(of(&limits, "modest", 1000).admit_connection().is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn tokens_are_limited_for_the_pod_and_then_for_its_namespace() {
        let limits = Limits::default();
        let granted = |namespace, uid| {
            let pod = of(&limits, namespace, uid);
            (0..1000).filter(|_| pod.admit_token().is_ok()).count()
        };
        assert_eq!(
            [0, 1, 2, 3, 4, 5].map(|uid| granted("noisy", uid)),
            [100, 100, 100, 100, 100, 0]
        );
        assert_eq!(granted("quiet", 6), 100);
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!(granted("noisy", 0), 10);
    }
}
