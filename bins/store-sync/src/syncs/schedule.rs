//! When a SecretSync is looked at again.

use std::{sync::Arc, time::Duration};

use keyrail_api::secrets_store::{REFRESH_ANNOTATION, Rotation, SecretSync};
use keyrail_runtime::Backoff;
use kube::ResourceExt;
use tokio::time::Instant;

use super::secret::Content;

/// A store may charge for each call, or lock an account that keeps failing.
const RETRY: Backoff = Backoff {
    first: Duration::from_secs(1),
    longest: Duration::from_secs(60),
};
/// Time for the watch to show a write of ours.
const WATCH_LAG: Duration = Duration::from_secs(2);
/// A new Lease holder spreads the fetches that may be overdue over this time.
const CATCH_UP: Duration = Duration::from_secs(300);

/// Changes with the SecretSync's spec or its class.
#[derive(Clone, PartialEq)]
pub struct Seen {
    uid: Option<String>,
    generation: Option<i64>,
    refresh: Option<String>,
    class: Option<Arc<String>>,
}

impl Seen {
    pub fn of(sync: &SecretSync, class: Option<Arc<String>>) -> Self {
        Self {
            uid: sync.uid(),
            generation: sync.metadata.generation,
            refresh: sync.annotations().get(REFRESH_ANNOTATION).cloned(),
            class,
        }
    }
}

/// How the last round ended.
#[derive(Clone)]
pub struct Memo {
    pub round: u64,
    /// When to look again, if nothing changes.
    pub next: Option<Instant>,
    seen: Seen,
    failures: u32,
    /// What the Secret should hold, and since when. `None` after a failure.
    content: Option<(Content, Instant)>,
    /// When the store is to be asked again, and by which interval.
    fetch: Option<(Instant, Duration)>,
}

impl Memo {
    pub fn begin(round: u64, seen: Seen) -> Self {
        Self {
            round,
            next: None,
            failures: 0,
            seen,
            content: None,
            fetch: None,
        }
    }

    /// Whether its spec or class has changed, or someone has edited or deleted the Secret.
    pub fn is_outdated(&self, seen: &Seen, stored: Option<&Content>) -> bool {
        let has_drifted = |(content, since): (Content, Instant)| {
            stored != Some(&content) && since.elapsed() >= WATCH_LAG
        };
        self.seen != *seen || self.content.is_some_and(has_drifted)
    }

    /// Whether the store need not be asked, if the settings are as they were.
    pub fn can_skip(&self, stored: &Content) -> bool {
        self.content.is_some_and(|it| it.0 == *stored)
            && self.fetch.is_none_or(|it| Instant::now() < it.0)
    }

    pub fn succeed(&mut self, content: Content, rotation: Rotation) {
        let now = Instant::now();
        self.content = Some((content, now));
        self.fetch = interval(rotation).map(|it| (now + it, it));
        // One more look, since nothing else would notice a deletion that comes right after the write.
        self.next = Some(now + self.fetch.map_or(WATCH_LAG, |it| it.1.min(WATCH_LAG)));
    }

    /// For a round that has not asked the store. `age` is the time since the Secret last changed.
    pub fn resume(
        &mut self,
        content: Content,
        rotation: Rotation,
        last: Option<&Self>,
        age: Duration,
    ) {
        let now = Instant::now();
        self.content = last
            .and_then(|it| it.content)
            .or(Some((content, now.checked_sub(WATCH_LAG).unwrap_or(now))));
        self.fetch = interval(rotation).map(|interval| {
            let known = last.and_then(|it| it.fetch).filter(|it| it.1 == interval);
            let spread = interval.min(CATCH_UP).mul_f64(fastrand::f64());
            known.unwrap_or((now + interval.saturating_sub(age).max(spread), interval))
        });
        self.next = self.fetch.map(|it| it.0);
    }

    pub fn content(&self) -> Option<Content> {
        self.content.map(|it| it.0)
    }

    pub fn fail(&mut self, last: Option<&Self>) {
        let before = last
            .filter(|it| it.seen == self.seen)
            .map_or(0, |it| it.failures);
        self.failures = before.saturating_add(1);
        self.content = None;
        self.next = Some(Instant::now() + RETRY.jittered(self.failures, fastrand::f64()));
    }
}

fn interval(rotation: Rotation) -> Option<Duration> {
    match rotation {
        Rotation::Every(interval) => Some(interval),
        Rotation::Never => None,
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::{ByteString, api::core::v1::Secret};
    use keyrail_volume::duration::{HOUR, MINUTE};
    use tokio::time::advance;

    use super::*;

    fn begin() -> Memo {
        Memo::begin(
            0,
            Seen {
                uid: None,
                generation: None,
                refresh: None,
                class: None,
            },
        )
    }

    fn content(value: &str) -> Content {
        Content::of(&Secret {
            data: Some([("key".to_owned(), ByteString(value.into()))].into()),
            ..Secret::default()
        })
    }

    #[tokio::test(start_paused = true)]
    async fn the_store_is_asked_again_only_after_its_interval_a_failure_or_an_edit() {
        let (ours, edited, mut first) = (content("a"), content("b"), begin());
        first.succeed(ours, Rotation::Every(HOUR));
        assert!(
            !first.is_outdated(&first.seen, None),
            "our own write is not shown yet"
        );
        advance(MINUTE).await;
        assert!(
            first.is_outdated(&first.seen, None) && first.is_outdated(&first.seen, Some(&edited))
        );
        assert!(first.can_skip(&ours) && !first.can_skip(&edited));
        let mut second = begin();
        second.resume(ours, Rotation::Every(HOUR), Some(&first), Duration::ZERO);
        assert_eq!(second.next, Some(Instant::now() + HOUR - MINUTE));
        advance(HOUR).await;
        assert!(!second.can_skip(&ours));
        first.succeed(ours, Rotation::Never);
        advance(HOUR * 999).await;
        assert!(first.can_skip(&ours));
        first.fail(None);
        assert!(!first.can_skip(&ours) && !first.is_outdated(&first.seen, None));
    }

    #[tokio::test(start_paused = true)]
    async fn a_status_that_cannot_be_written_slows_the_fetches_down() {
        let last = (0..9).fold(None, |last, _| {
            let mut memo = begin();
            memo.succeed(content("a"), Rotation::Never);
            memo.fail(last.as_ref());
            Some(memo)
        });
        assert!(last.unwrap().next > Some(Instant::now() + MINUTE / 2));
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_lease_holder_keeps_the_interval_and_spreads_what_is_overdue() {
        let wait = |rotation, age| {
            let mut memo = begin();
            memo.resume(content("a"), rotation, None, age);
            memo.next.map(|it| it - Instant::now())
        };
        assert_eq!(wait(Rotation::Never, HOUR), None);
        assert_eq!(wait(Rotation::Every(HOUR), MINUTE), Some(HOUR - MINUTE));
        assert!(wait(Rotation::Every(HOUR), HOUR * 9).unwrap() <= CATCH_UP);
    }
}
