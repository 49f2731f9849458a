//! The one rule for trying again after failures.

use std::time::Duration;

/// A pause that doubles with each failure in a row, up to a limit.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    /// The pause after the first failure.
    pub first: Duration,
    /// No pause is longer.
    pub longest: Duration,
}

impl Backoff {
    /// The pause after this many failures in a row. There is none before the first.
    pub fn after(self, failures: u32) -> Duration {
        let Some(doublings) = failures.checked_sub(1) else {
            return Duration::ZERO;
        };
        let pause = self.first.saturating_mul(2_u32.saturating_pow(doublings));
        pause.min(self.longest)
    }

    /// Up to a quarter less, so that callers that failed together do not return together. `chance`
    /// is from 0 to 1.
    pub fn jittered(self, failures: u32, chance: f64) -> Duration {
        self.after(failures).mul_f64(1.0 - chance / 4.0)
    }

    /// Up to half less, for a failure that every node meets in the same moment.
    pub fn widely_jittered(self, failures: u32, chance: f64) -> Duration {
        self.after(failures).mul_f64(1.0 - chance / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_doubles_up_to_its_limit() {
        let backoff = Backoff {
            first: Duration::from_secs(4),
            longest: Duration::from_secs(60),
        };
        for (failures, chance, seconds) in [
            (0, 0.0, 0),
            (1, 0.0, 4),
            (1, 1.0, 3),
            (4, 0.0, 32),
            (5, 0.0, 60),
            (u32::MAX, 1.0, 45),
        ] {
            let pause = backoff.jittered(failures, chance);
            assert_eq!(pause, Duration::from_secs(seconds), "after {failures}");
        }
    }
}
