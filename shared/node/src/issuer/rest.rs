//! How a node holds back its checks while the issuers are busy.
//!
//! Every renewal after a change of class begins with a check. If each volume tried again by itself,
//! the retries of a large cluster would leave the issuers no time for new mounts.

use std::time::Duration;

use tokio::time::Instant;

const SHORTEST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(30);
/// A refusal this soon after a rest doubles the next one.
const SOON: Duration = Duration::from_secs(5);

/// A time in which the node makes no check.
pub struct Rest {
    until: Instant,
    /// Before jitter.
    length: Duration,
}

impl Default for Rest {
    fn default() -> Self {
        Self {
            until: Instant::now(),
            length: Duration::ZERO,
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
        self.length = match self.until.elapsed() < SOON {
            true => (self.length * 2).clamp(SHORTEST, LONGEST),
            false => SHORTEST,
        };
        self.until = Instant::now() + self.length.mul_f64(1.0 - chance / 2.0);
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
