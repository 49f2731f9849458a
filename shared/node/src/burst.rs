//! Delays background work while Pods are starting.
//!
//! A thread's priority cannot do that: it counts only inside our own container, and not against the
//! kubelet, the containers that it starts or the API server.

use std::time::Duration;

use tokio::time::Instant;

/// Detects a run of events that follow each other closely.
pub struct Burst {
    /// A gap this long ends it.
    quiet: Duration,
    /// The longest delay. Without it, a node that is never quiet would never catch up.
    longest: Duration,
    first_and_last: Option<(Instant, Instant)>,
}

impl Burst {
    /// A burst ends after a gap of `quiet`, and delays other work for at most `longest`.
    pub fn new(quiet: Duration, longest: Duration) -> Self {
        Self {
            quiet,
            longest,
            first_and_last: None,
        }
    }

    /// Records an event, which starts a burst or extends the current one.
    pub fn note(&mut self, now: Instant) {
        let under_way = self
            .first_and_last
            .filter(|(_, last)| now < *last + self.quiet);
        self.first_and_last = Some((under_way.map_or(now, |(first, _)| first), now));
    }

    /// Until when to delay other work if nothing more happens, or `None` to go ahead.
    pub fn lasts_until(&self, now: Instant) -> Option<Instant> {
        let (first, last) = self.first_and_last?;
        Some((last + self.quiet).min(first + self.longest)).filter(|end| *end > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_waits_for_a_gap_but_not_for_ever() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        for (events, now, end) in [
            (&[][..], 0, None),
            (&[0], 1, Some(3)),
            (&[0], 3, None),
            (&[0, 2], 3, Some(5)),
            (&[0, 2, 4, 6], 6, Some(7)),
            (&[0, 2, 4, 6, 8], 8, None),
            (&[0, 2, 4, 6, 8, 11], 11, Some(14)),
        ] {
            let mut burst = Burst::new(Duration::from_secs(3), Duration::from_secs(7));
            events.iter().for_each(|second| burst.note(at(*second)));
            assert_eq!(
                burst.lasts_until(at(now)),
                end.map(at),
                "{events:?} at {now}"
            );
        }
    }
}
