//! The rate limits of each node and each namespace on this replica.
//!
//! Work is charged just before it is done, so an answer that comes from memory costs nothing.

use std::{
    num::NonZero,
    sync::atomic::{AtomicBool, Ordering},
};

use keyrail_fair::{FairQueue, Permit, RateLimit};
use keyrail_volume::{Notice, ObjectName, Reason};

/// Reads of tenants' objects, each of which may have a megabyte: in all, and for one namespace.
const READS_AT_ONCE: (usize, usize) = (32, 8);

#[derive(clap::Args)]
pub struct Rates {
    /// Rate limit for each node, in requests per second per replica. Bursts of four times that are
    /// allowed
    #[arg(long, env = "KEYRAIL_NODE_RATE", default_value = "300")]
    node_rate: NonZero<u32>,

    /// The same for the mounts and renewals of each namespace. Each 32 KiB of content counts as one
    /// more request
    #[arg(long, env = "KEYRAIL_NAMESPACE_RATE", default_value = "300")]
    namespace_rate: NonZero<u32>,
}

pub struct RateLimits {
    per_node: RateLimit,
    per_namespace: RateLimit,
    reads: FairQueue,
}

impl RateLimits {
    pub fn new(rates: &Rates) -> Self {
        Self {
            per_node: RateLimit::per_second(rates.node_rate),
            per_namespace: RateLimit::per_second(rates.namespace_rate),
            reads: FairQueue::new(READS_AT_ONCE.0, READS_AT_ONCE.1),
        }
    }

    pub fn charge_node(&self, node: &ObjectName) -> Result<(), Notice> {
        take(&self.per_node, "node", node, 1)
    }

    /// For an answer of about `bytes` that serves no one namespace.
    pub fn charge_node_for(&self, node: &ObjectName, bytes: usize) -> Result<(), Notice> {
        take(&self.per_node, "node", node, RateLimit::tokens_for(bytes))
    }

    pub fn meter<'a>(&'a self, namespace: &'a ObjectName) -> Meter<'a> {
        Meter {
            rate_limits: self,
            namespace,
            is_waived: false,
            is_begun: AtomicBool::new(false),
        }
    }
}

/// Charges the work for one question to its namespace's rate limit.
pub struct Meter<'a> {
    rate_limits: &'a RateLimits,
    namespace: &'a ObjectName,
    /// For a question that must never be told to wait.
    pub is_waived: bool,
    is_begun: AtomicBool,
}

impl Meter<'_> {
    /// For work that moves about `bytes`. A question's first piece of work costs one token more.
    pub fn charge(&self, bytes: usize) -> Result<(), Notice> {
        self.charge_tokens(RateLimit::tokens_for(bytes))
    }

    /// For reading `objects` objects of about `bytes` in all. Keep the permit while they are in
    /// memory.
    pub async fn charge_reads(&self, objects: usize, bytes: usize) -> Result<Permit, Notice> {
        let further = objects.saturating_sub(1).try_into().unwrap_or(u32::MAX);
        self.charge_tokens(RateLimit::tokens_for(bytes).saturating_add(further))?;
        Ok(self
            .rate_limits
            .reads
            .acquire(self.namespace.as_str())
            .await)
    }

    fn charge_tokens(&self, tokens: u32) -> Result<(), Notice> {
        match tokens.saturating_add((!self.is_begun.swap(true, Ordering::Relaxed)).into()) {
            tokens if tokens == 0 || self.is_waived => Ok(()),
            tokens => take(
                &self.rate_limits.per_namespace,
                "namespace",
                self.namespace,
                tokens,
            ),
        }
    }
}

fn take(limit: &RateLimit, kind: &str, user: &ObjectName, tokens: u32) -> Result<(), Notice> {
    if limit.try_take(user.as_str(), tokens) {
        return Ok(());
    }
    let cause = format_args!(
        "{kind} {user} asks for more than its share, and waits its turn: see the issuer's --{kind}-rate"
    );
    Err(Notice::new(Reason::Throttled, cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_question_costs_one_token_if_it_causes_work_and_more_for_its_bytes() {
        let rate = NonZero::new(25).unwrap();
        let rate_limits = RateLimits::new(&Rates {
            node_rate: rate,
            namespace_rate: rate,
        });
        for (namespace, pieces, answered) in [
            ("waits", &[][..], 1000),
            ("signs", &[2000], 100),
            ("reads-and-signs", &[0, 2000], 100),
            ("copies-a-megabyte", &[1 << 20], 3),
        ] {
            let name = namespace.parse().unwrap();
            let is_answered = |_: &i32| {
                let meter = rate_limits.meter(&name);
                pieces.iter().all(|bytes| meter.charge(*bytes).is_ok())
            };
            assert_eq!(
                (0..1000).filter(is_answered).count(),
                answered,
                "{namespace}"
            );
        }
    }
}
