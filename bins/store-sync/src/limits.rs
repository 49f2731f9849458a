//! Limits on each namespace's rate, memory and concurrency, so that none can starve the others.

use std::time::Duration;

use keyrail_fair::{Budget, FairQueue, Permit, RateLimit, Reservation, weight};
use keyrail_messages::secrets_store::Part;
use keyrail_volume::{Notice, ObjectName, Reason};

/// The rate limit: 300 syncs a second. Each 32 KiB of content counts as one more sync.
const INTERVAL: Duration = Duration::from_micros(3333);
const BURST: u32 = 1200;
/// Bytes of content in requests in progress. One namespace can use 8 MiB, which is half of what the
/// bus lets in.
const MEMORY_BUDGET: u64 = 12 << 20;
/// The least that a request is charged, so that one namespace takes at most 256 of the bus's 1,024
/// request slots.
const MIN_REQUEST_BYTES: usize = 32 << 10;
/// Limited because even a small sync may read a Secret of 1 MiB.
const MAX_CONCURRENT: usize = 16;
const MAX_CONCURRENT_PER_NAMESPACE: usize = 4;

pub struct Limits {
    rate: RateLimit,
    bytes: Budget,
    work: FairQueue,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            rate: RateLimit::new(INTERVAL, BURST),
            bytes: Budget::new(MEMORY_BUDGET),
            work: FairQueue::new(MAX_CONCURRENT, MAX_CONCURRENT_PER_NAMESPACE),
        }
    }
}

impl Limits {
    /// Waits for a permit. Fails at once if the namespace is over its rate limit or memory budget.
    pub async fn acquire(
        &self,
        namespace: &ObjectName,
        part: &Part,
    ) -> Result<(Reservation, Permit), Notice> {
        let size = match part {
            Part::Secret { files, .. } => {
                weight::of_strings(files.iter().map(|file| file.bytes.as_slice()))
            }
            Part::Status { objects, .. } => weight::of_map(objects),
        };
        let reserved = self
            .bytes
            .reserve(namespace.as_str(), size.max(MIN_REQUEST_BYTES) as u64)
            .ok();
        let reserved = reserved.filter(|_| {
            self.rate
                .try_take(namespace.as_str(), 1 + RateLimit::tokens_for(size))
        });
        let reserved = reserved.ok_or_else(|| {
            let fix = "sync fewer or smaller Secrets, or rotate less often";
            Notice::new(
                Reason::Throttled,
                format_args!("namespace {namespace} has more than its share of store-sync: {fix}"),
            )
        })?;
        Ok((reserved, self.work.acquire(namespace.as_str()).await))
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, future::maybe_done};
    use keyrail_volume::File;

    use super::*;

    #[tokio::test]
    async fn large_syncs_that_hang_are_bounded_and_keep_no_other_namespace_waiting() {
        let files = vec![File::new(&"f".parse().unwrap(), vec![0; 1_000_000])];
        let large = Part::Secret {
            name: "s".parse().unwrap(),
            files,
            is_fresh: true,
        };
        let (limits, greedy) = (Limits::default(), "greedy".parse().unwrap());
        let mut calls: Vec<_> = (0..1000)
            .map(|_| Box::pin(maybe_done(limits.acquire(&greedy, &large))))
            .collect();
        let queued = calls
            .iter_mut()
            .filter_map(|call| call.as_mut().now_or_never().is_none().then_some(()))
            .count();
        assert_eq!(
            (queued, limits.bytes.used() / 1_000_000),
            (8 - MAX_CONCURRENT_PER_NAMESPACE, 8)
        );
        assert!(
            limits
                .acquire(&"modest".parse().unwrap(), &large)
                .now_or_never()
                .unwrap()
                .is_ok()
        );
    }
}
