//! How a node slows down when its questions fail.

use std::time::Duration;

use keyrail_volume::Notice;
use tokio::time::Instant;

/// How long an unanswered question counts as an outage. This is over the longest timeout, so that
/// it lasts from one failed question to the next.
const OUTAGE_LASTS: Duration = Duration::from_secs(10);
/// How long checks are held back after a busy issuer has refused a question. If each volume found
/// that out by itself, a large cluster's checks would leave the issuers no time for new mounts.
const BUSY_LASTS: Duration = Duration::from_secs(2);

/// What the last failure of a question means for the next ones.
#[derive(Default)]
pub struct Throttle {
    outage: Option<(Notice, Instant)>,
    refused_at: Option<Instant>,
}

impl Throttle {
    /// Notes a question that got no answer, or only a provisional one.
    pub fn note_failure(&mut self, cause: &Notice, is_busy: bool) {
        self.outage = Some((cause.clone(), Instant::now()));
        self.refused_at = is_busy.then(Instant::now).or(self.refused_at);
    }

    pub fn outage(&self) -> Option<Notice> {
        let (cause, since) = self.outage.as_ref()?;
        (since.elapsed() < OUTAGE_LASTS).then(|| cause.clone())
    }

    pub fn holds_back_checks(&self) -> bool {
        self.refused_at.is_some_and(|it| it.elapsed() < BUSY_LASTS)
    }
}

#[cfg(test)]
mod tests {
    use keyrail_volume::Reason;
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_busy_issuer_holds_back_checks_and_only_for_a_moment() {
        let mut throttle = Throttle::default();
        for (is_busy, seconds, expected) in [
            (None, 0, (false, false)),
            (Some(false), 9, (true, false)),
            (None, 1, (false, false)),
            (Some(true), 1, (true, true)),
            (Some(false), 0, (true, true)),
            (None, 1, (true, false)),
        ] {
            if let Some(is_busy) = is_busy {
                throttle.note_failure(&Notice::new(Reason::KeyrailUnavailable, ""), is_busy);
            }
            advance(Duration::from_secs(seconds)).await;
            let state = (throttle.outage().is_some(), throttle.holds_back_checks());
            assert_eq!(state, expected, "{seconds} s after {is_busy:?}");
        }
    }
}
