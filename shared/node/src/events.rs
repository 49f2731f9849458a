//! Tells a Pod's owner what happens to its volumes, without ever holding up a mount.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use keyrail_api::pod;
use keyrail_fair::{Budget, FairQueue, RateLimit};
use keyrail_kube::{CallError, event::Reporter};
use keyrail_volume::{Notice, ObjectName, PodId};
use parking_lot::Mutex;
use tokio::time::Instant;

const QUEUE: u64 = 4096;
/// Concurrent writes: in all, and for one namespace.
const AT_ONCE: (usize, usize) = (8, 4);
/// The rate limit for one namespace: the interval between Events, and the burst size.
const RATE: (Duration, u32) = (Duration::from_millis(100), 1000);
/// Events expire, so a cause that lasts is reported again.
const REPEAT_WARNING_AFTER: Duration = Duration::from_secs(600);
/// A cause that comes back is reported again, so that the newest Event is true. This delay limits
/// the Events of one that flaps.
const REPEAT_RETURNED_AFTER: Duration = Duration::from_secs(20);
const RETRY_AFTER: Duration = Duration::from_secs(2);
const TRIES: usize = 3;

struct Warning {
    pod: PodId,
    volume: ObjectName,
    notice: Notice,
    is_wait: bool,
}

/// Until when a repeat is suppressed: by volume, and then by a hash of the notice and whether it is
/// a wait.
type Suppressed = HashMap<(PodId, ObjectName), HashMap<(u64, bool), Instant>>;

/// Writes warning Events on Pods in the background, with deduplication and a rate limit for each
/// namespace.
pub struct Events {
    reporter: Reporter,
    suppressed: Arc<Mutex<Suppressed>>,
    hasher: RandomState,
    rate: RateLimit,
    queued: Budget,
    writes: FairQueue,
}

impl Events {
    /// Events are written through `reporter`.
    pub fn new(reporter: Reporter) -> Self {
        Self {
            reporter,
            suppressed: Arc::default(),
            hasher: RandomState::new(),
            rate: RateLimit::new(RATE.0, RATE.1),
            queued: Budget::new(QUEUE),
            writes: FairQueue::new(AT_ONCE.0, AT_ONCE.1),
        }
    }

    /// Logs `notice` and makes it an Event, unless that was done a short while ago. False if it was
    /// dropped because its namespace is over its limit.
    pub fn warn(&self, pod: &PodId, volume: &ObjectName, notice: &Notice) -> bool {
        self.submit(Warning {
            pod: pod.clone(),
            volume: volume.clone(),
            notice: notice.clone(),
            is_wait: false,
        })
    }

    /// Like [`Self::warn`], for what a volume waits for. This supersedes its earlier waits, which
    /// are reported anew if they come back.
    pub fn warn_of_wait(&self, pod: &PodId, volume: &ObjectName, notice: &Notice) {
        self.submit(Warning {
            pod: pod.clone(),
            volume: volume.clone(),
            notice: notice.clone(),
            is_wait: true,
        });
    }

    fn submit(&self, warning: Warning) -> bool {
        let (volume, what) = (
            (warning.pod.clone(), warning.volume.clone()),
            (self.hasher.hash_one(&warning.notice), warning.is_wait),
        );
        let (now, mut suppressed) = (Instant::now(), self.suppressed.lock());
        if suppressed
            .get(&volume)
            .and_then(|recent| recent.get(&what))
            .is_some_and(|until| now < *until)
        {
            return true;
        }
        let namespace = warning.pod.namespace.as_str();
        let Some(reservation) = self
            .queued
            .reserve(namespace, 1)
            .ok()
            .filter(|_| self.rate.try_take(namespace, 1))
        else {
            return false;
        };
        tracing::warn!(pod = %warning.pod, reason = warning.notice.reason, "volume {}: {}", warning.volume, warning.notice);
        if suppressed.len() == suppressed.capacity() {
            suppressed.retain(|_, recent| recent.values().any(|until| now < *until));
        }
        let recent = suppressed.entry(volume.clone()).or_default();
        recent.retain(|(_, was_wait), until| {
            if warning.is_wait && *was_wait {
                *until = (now + REPEAT_RETURNED_AFTER).min(*until);
            }
            now < *until
        });
        recent.insert(what, now + REPEAT_WARNING_AFTER);
        let (reporter, suppressed, writes) = (
            self.reporter.clone(),
            self.suppressed.clone(),
            self.writes.clone(),
        );
        tokio::spawn(async move {
            let _permits = (
                reservation,
                writes.acquire(warning.pod.namespace.as_str()).await,
            );
            if let Err(error) = write(&reporter, &warning).await {
                tracing::warn!(pod = %warning.pod, %error, "cannot write an Event");
                suppressed
                    .lock()
                    .entry(volume)
                    .or_default()
                    .insert(what, Instant::now() + REPEAT_RETURNED_AFTER);
            }
        });
        true
    }
}

async fn write(
    reporter: &Reporter,
    Warning {
        pod,
        volume,
        notice,
        ..
    }: &Warning,
) -> Result<(), CallError> {
    let (about, message) = (pod::reference(pod), format!("volume {volume}: {notice}"));
    let occasion = fastrand::u64(..);
    for tries in 1.. {
        match reporter
            .warn_on(occasion, &about, &notice.reason, &message)
            .await
        {
            // Our admission policy refuses until its own watch has shown the Pod.
            Err(CallError::Status { code: 422, .. }) if tries < TRIES => {
                tokio::time::sleep(RETRY_AFTER).await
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
