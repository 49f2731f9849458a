//! The rule that tells news from a repeat.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use tokio::time::Instant;

use super::{Event, Kind, REPEAT_AFTER};

/// A cause that comes back is written again, so that the newest Event is true. This pause limits the
/// Events of one that flaps, and the attempts at one that cannot be written.
const RETURN_AFTER: Duration = Duration::from_secs(20);

/// What has been written lately, by object and part. It keeps hashes, since tenants choose the text.
#[derive(Default)]
pub(super) struct Recent {
    written: HashMap<u64, Vec<Written>>,
    hasher: RandomState,
}

struct Written {
    reason: u64,
    content: u64,
    is_wait: bool,
    may_be_reworded: bool,
    at: Instant,
    /// When it stops counting.
    until: Instant,
}

impl Recent {
    pub(super) fn is_repeat(&self, event: &Event, now: Instant) -> bool {
        let (reason, content) = (self.hasher.hash_one(&event.reason), self.content(event));
        let is_reworded_too_soon = |it: &Written| {
            let is_soon = event
                .reworded_after
                .is_some_and(|pause| now < it.at + pause);
            is_soon && it.may_be_reworded && it.reason == reason
        };
        let mut earlier = self.earlier(event).filter(|it| now < it.until);
        earlier.any(|it| it.content == content || is_reworded_too_soon(it))
    }

    pub(super) fn has_waited(&self, event: &Event) -> bool {
        self.earlier(event).any(|it| it.is_wait)
    }

    pub(super) fn note(&mut self, event: &Event, now: Instant) {
        if event.kind == Kind::Recovery {
            // It is no repeat of the last recovery either: its caller has seen trouble since.
            self.written.remove(&self.topic(event));
            return;
        }
        if self.written.len() == self.written.capacity() {
            self.written
                .retain(|_, all| all.iter().any(|it| now < it.until));
        }
        let new = Written {
            reason: self.hasher.hash_one(&event.reason),
            content: self.content(event),
            is_wait: event.kind == Kind::Wait,
            may_be_reworded: event.reworded_after.is_some(),
            at: now,
            until: now + REPEAT_AFTER,
        };
        let all = self.written.entry(self.topic(event)).or_default();
        all.retain_mut(|it| {
            if new.is_wait && it.is_wait {
                it.until = it.until.min(now + RETURN_AFTER);
            }
            now < it.until
        });
        all.push(new);
    }

    /// An Event that was noted has not been written after all.
    pub(super) fn note_failure(&mut self, event: &Event, now: Instant) {
        let content = self.content(event);
        let all = self.written.get_mut(&self.topic(event)).into_iter();
        for it in all.flatten().filter(|it| it.content == content) {
            it.until = now + RETURN_AFTER;
        }
    }

    fn earlier(&self, event: &Event) -> impl Iterator<Item = &Written> {
        self.written.get(&self.topic(event)).into_iter().flatten()
    }

    fn topic(&self, Event { about, part, .. }: &Event) -> u64 {
        let object = (&about.kind, &about.namespace, &about.name, &about.uid);
        self.hasher.hash_one((object, part))
    }

    fn content(&self, event: &Event) -> u64 {
        let is_wait = event.kind == Kind::Wait;
        self.hasher
            .hash_one((is_wait, &event.reason, &event.message, event.shared))
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ObjectReference;

    use super::*;

    fn event(kind: Kind, reason: &str, message: &str) -> Event {
        Event::new(kind, ObjectReference::default(), reason, message)
    }

    /// Offers each Event at its second, and checks whether it is news.
    #[track_caller]
    fn check(story: &[(u64, &Event, bool)]) {
        let (start, mut recent) = (Instant::now(), Recent::default());
        for (step, (second, event, is_news)) in story.iter().enumerate() {
            let now = start + Duration::from_secs(*second);
            assert_eq!(!recent.is_repeat(event, now), *is_news, "step {step}");
            if *is_news {
                recent.note(event, now);
            }
        }
    }

    #[test]
    fn a_lasting_cause_is_written_every_ten_minutes_and_a_changed_one_at_once() {
        let first = event(Kind::Warning, "A", "1");
        check(&[
            (0, &first, true),
            (1, &event(Kind::Warning, "A", "2"), true),
            (1, &first.clone().of_part("tls"), true),
            (1, &first.clone().shared(7), true),
            (599, &first, false),
            (600, &first, true),
            (601, &first, false),
        ]);
    }

    #[test]
    fn a_wait_that_comes_back_is_news_unless_it_flaps() {
        let (ca, class) = (event(Kind::Wait, "Ca", ""), event(Kind::Wait, "Class", ""));
        let advice = event(Kind::Warning, "Advice", "");
        check(&[
            (0, &advice, true),
            (0, &ca, true),
            (1, &class, true),
            (2, &ca, false),
            (21, &ca, true),
            (21, &advice, false),
        ]);
    }

    #[test]
    fn after_a_recovery_every_warning_of_that_part_is_news() {
        let (fault, over) = (event(Kind::Warning, "A", ""), event(Kind::Recovery, "", ""));
        let elsewhere = fault.clone().of_part("other");
        check(&[
            (0, &fault, true),
            (0, &elsewhere, true),
            (1, &over, true),
            (2, &fault, true),
            (2, &elsewhere, false),
            (3, &over, true),
        ]);
    }

    #[test]
    fn changing_words_make_one_event_for_each_pause() {
        let said = |reason, words| {
            event(Kind::Warning, reason, words).reworded_after(Duration::from_secs(30))
        };
        check(&[
            (0, &event(Kind::Warning, "A", "advice"), true),
            (0, &said("A", "1"), true),
            (1, &said("B", "1"), true),
            (29, &said("A", "2"), false),
            (30, &said("A", "3"), true),
            (99, &said("A", "3"), false),
        ]);
    }

    #[test]
    fn what_could_not_be_written_is_soon_news_again() {
        let (start, mut recent) = (Instant::now(), Recent::default());
        let fault = event(Kind::Warning, "A", "").reworded_after(REPEAT_AFTER);
        recent.note(&fault, start);
        recent.note_failure(&fault, start);
        assert!(recent.is_repeat(&fault, start + RETURN_AFTER / 2));
        assert!(!recent.is_repeat(&fault, start + RETURN_AFTER));
    }
}
