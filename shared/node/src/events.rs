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

struct Report {
    pod: PodId,
    volume: ObjectName,
    notice: Notice,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Warning,
    Wait,
    Recovery,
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
        self.submit(Report {
            pod: pod.clone(),
            volume: volume.clone(),
            notice: notice.clone(),
            kind: Kind::Warning,
        })
    }

    /// Like [`Self::warn`], for what a volume waits for. This supersedes its earlier waits, which
    /// are reported anew if they come back.
    pub fn warn_of_wait(&self, pod: &PodId, volume: &ObjectName, notice: &Notice) {
        self.submit(Report {
            pod: pod.clone(),
            volume: volume.clone(),
            notice: notice.clone(),
            kind: Kind::Wait,
        });
    }

    /// Makes `notice` a normal Event, which says that the volume's earlier warnings have ended.
    /// They are reported anew if they come back.
    pub fn inform_of_recovery(&self, pod: &PodId, volume: &ObjectName, notice: &Notice) {
        self.suppressed
            .lock()
            .remove(&(pod.clone(), volume.clone()));
        self.submit(Report {
            pod: pod.clone(),
            volume: volume.clone(),
            notice: notice.clone(),
            kind: Kind::Recovery,
        });
    }

    fn submit(&self, report: Report) -> bool {
        let is_wait = report.kind == Kind::Wait;
        let (volume, what) = (
            (report.pod.clone(), report.volume.clone()),
            (self.hasher.hash_one(&report.notice), is_wait),
        );
        let (now, mut suppressed) = (Instant::now(), self.suppressed.lock());
        if suppressed
            .get(&volume)
            .and_then(|recent| recent.get(&what))
            .is_some_and(|until| now < *until)
        {
            return true;
        }
        let namespace = report.pod.namespace.as_str();
        let Some(reservation) = self
            .queued
            .reserve(namespace, 1)
            .ok()
            .filter(|_| self.rate.try_take(namespace, 1))
        else {
            return false;
        };
        if report.kind == Kind::Recovery {
            tracing::info!(pod = %report.pod, "volume {}: {}", report.volume, report.notice);
        } else {
            tracing::warn!(pod = %report.pod, reason = report.notice.reason, "volume {}: {}", report.volume, report.notice);
        }
        if suppressed.len() == suppressed.capacity() {
            suppressed.retain(|_, recent| recent.values().any(|until| now < *until));
        }
        let recent = suppressed.entry(volume.clone()).or_default();
        recent.retain(|(_, was_wait), until| {
            if is_wait && *was_wait {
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
                writes.acquire(report.pod.namespace.as_str()).await,
            );
            if let Err(error) = write(&reporter, &report).await {
                tracing::warn!(pod = %report.pod, %error, "cannot write an Event");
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
    Report {
        pod,
        volume,
        notice,
        kind,
    }: &Report,
) -> Result<(), CallError> {
    let (about, message) = (pod::reference(pod), format!("volume {volume}: {notice}"));
    let occasion = fastrand::u64(..);
    for tries in 1.. {
        let written = match kind {
            Kind::Recovery => {
                reporter
                    .inform_on(occasion, &about, &notice.reason, &message)
                    .await
            }
            Kind::Warning | Kind::Wait => {
                reporter
                    .warn_on(occasion, &about, &notice.reason, &message)
                    .await
            }
        };
        match written {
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
