//! How a node holds back its checks while the issuers are busy.
//!
//! Every renewal after a change of class begins with a check. If each volume tried again by itself,
//! the retries of a large cluster would leave the issuers no time for new mounts.

use std::time::Duration;

use keyrail_runtime::Backoff;
use tokio::time::Instant;

const LENGTH: Backoff = Backoff {
    first: Duration::from_secs(1),
    longest: Duration::from_secs(30),
};
/// A refusal this soon after a rest doubles the next one.
const SOON: Duration = Duration::from_secs(5);

/// A time in which the node makes no check.
pub struct Rest {
    until: Instant,
    /// How many have followed each other closely.
    in_a_row: u32,
}

impl Default for Rest {
    fn default() -> Self {
        Self {
            until: Instant::now(),
            in_a_row: 0,
        }
    }
}

impl Rest {
    /// `None` once it is over.
    pub fn left(&self) -> Option<Duration> {
        Some(self.until.duration_since(Instant::now())).filter(|left| !left.is_zero())
    }

    /// Notes that a busy issuer has refused a question. `chance` is from 0 to 1.
    pub fn begin(&mut self, chance: f64) {
        // The questions that were open when the rest began are refused too.
        if self.left().is_some() {
            return;
        }
        self.in_a_row = match self.until.elapsed() < SOON {
            true => self.in_a_row.saturating_add(1),
            false => 1,
        };
        // More jitter than usual, since every node is refused at the same moment.
        self.until = Instant::now() + LENGTH.after(self.in_a_row).mul_f64(1.0 - chance / 2.0);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_rest_doubles_for_as_long_as_the_issuers_stay_busy() {
        let mut rest = Rest::default();
        assert_eq!(rest.left(), None);
        for (after, chance, millis) in [
            (0, 0.0, 1000),
            (400, 0.0, 600),
            (600, 0.0, 2000),
            (6000, 1.0, 2000),
            (2000, 0.0, 8000),
            (8000, 0.0, 16_000),
            (16_000, 0.0, 30_000),
            (30_000, 0.0, 30_000),
            (35_000, 0.0, 1000),
        ] {
            advance(Duration::from_millis(after)).await;
            rest.begin(chance);
            let expected = Duration::from_millis(millis);
            assert_eq!(rest.left(), Some(expected), "{after} ms later");
        }
    }
}
