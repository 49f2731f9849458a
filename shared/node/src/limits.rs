//! The concurrency and rate limits of each namespace on this node. The numbers are in
//! `docs/budgets.md`.

use std::time::Duration;

use keyrail_fair::{Budget, FairQueue, Permit, RateLimit, Reservation};
use keyrail_volume::{Notice, ObjectName, Reason};

/// The most calls of the kubelet that are held at once. One namespace may have 1,024 of them.
const CALLS: u64 = 1536;

/// The priority of a question within its namespace, highest first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// The Pod is being deleted, which its mount must not delay. No rate limit applies.
    Deleting,
    /// The volume is in use, and is being checked, renewed or adopted.
    Running,
    /// The volume is yet to be mounted.
    New,
}

/// The queues and rate limits that keep one namespace from starving the others on a node.
pub struct Limits {
    calls: Budget,
    questions: FairQueue,
    question_rate: RateLimit,
    listener_questions: FairQueue,
    syncs: FairQueue,
    /// Concurrent calls to Secrets Store providers.
    pub fetches: FairQueue,
    /// Concurrent renewals and checks, so that a change of a whole class neither floods the issuer
    /// nor takes every core from new mounts.
    pub renewals: FairQueue,
    /// The rate of renewals. Checks do not count.
    pub renewal_rate: RateLimit,
    /// The rate of RSA keys for renewals. Each takes a tenth of a second of a core.
    pub renewal_key_rate: RateLimit,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            calls: Budget::new(CALLS),
            questions: FairQueue::new(64, 8),
            question_rate: RateLimit::new(Duration::from_millis(5), 800),
            listener_questions: FairQueue::new(64, 8),
            syncs: FairQueue::new(32, 4),
            fetches: FairQueue::new(128, 16),
            renewals: FairQueue::new(16, 4),
            renewal_rate: RateLimit::new(Duration::from_millis(20), 1000),
            renewal_key_rate: RateLimit::new(Duration::from_millis(200), 256),
        }
    }
}

impl Limits {
    /// Admits a call of the kubelet, unless its namespace has too many held already. Keep the
    /// reservation until the call ends.
    pub fn admit_call(&self, namespace: &ObjectName) -> Result<Reservation, Notice> {
        self.calls.reserve(namespace.as_str(), 1).map_err(|_| {
            let fix = "the kubelet calls again when others have ended";
            Notice::new(
                Reason::OverBudget,
                format_args!("too many volumes of namespace {namespace} wait on this node: {fix}"),
            )
        })
    }

    /// Waits until the namespace may ask the issuer. Keep the permit while the answer is in memory.
    pub async fn issuer_permit(&self, namespace: &ObjectName, urgency: Urgency) -> Permit {
        let permit = self
            .questions
            .acquire_ranked(namespace.as_str(), urgency as i64)
            .await;
        if urgency != Urgency::Deleting {
            self.question_rate.take(namespace.as_str()).await;
        }
        permit
    }

    /// Waits until the namespace may ask listener-resolver. This has its own queue, so that an
    /// outage of the resolver delays no volume without listeners.
    pub async fn resolver_permit(&self, namespace: &ObjectName) -> Permit {
        let permit = self.listener_questions.acquire(namespace.as_str()).await;
        self.question_rate.take(namespace.as_str()).await;
        permit
    }

    /// Waits until the namespace may ask store-sync, which has its own queue too.
    pub async fn sync_permit(&self, namespace: &ObjectName) -> Permit {
        let permit = self.syncs.acquire(namespace.as_str()).await;
        self.question_rate.take(namespace.as_str()).await;
        permit
    }
}

/// The notice for a volume that waits because its namespace is over one of these limits.
pub fn throttled(namespace: &ObjectName) -> Notice {
    let fix = "use fewer or smaller volumes, or longer lifetimes";
    Notice::new(
        Reason::Throttled,
        format_args!(
            "namespace {namespace} asks more of this node than its share, and waits: {fix}"
        ),
    )
}
