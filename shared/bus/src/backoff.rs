//! How a caller slows down while the bus or its responder is overloaded.
//!
//! A responder cannot see questions that queue inside NATS. Only their callers can make that queue
//! shorter.

use std::time::Duration;

use crate::AskError;

const TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_secs(1);
/// The largest slowdown. It keeps the timeout below the longest time that a responder works on a
/// question.
const SLOWEST: u32 = 4;

/// The timeout and the pause for one question that is repeated until it is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    slowdown: u32,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { slowdown: 1 }
    }
}

impl Backoff {
    /// Backs off after a timeout or a busy responder, and resets after any other outcome.
    pub fn note<T>(&mut self, outcome: &Result<T, AskError>) {
        self.slowdown = match outcome {
            Err(AskError::Silence(_) | AskError::Busy(_)) => (self.slowdown * 2).min(SLOWEST),
            // An outage is not made worse by questions, and its end should be noticed soon.
            _ => 1,
        };
    }

    /// How long to wait for the next answer.
    pub fn timeout(self) -> Duration {
        TIMEOUT * self.slowdown
    }

    /// How long to wait before asking again. Backoff adds jitter, so that callers do not all return
    /// together.
    pub fn pause(self) -> Duration {
        PAUSE + (PAUSE * (self.slowdown - 1)).mul_f64(fastrand::f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Identity::Issuer;

    #[test]
    fn only_overload_slows_a_caller_down_and_only_so_far() {
        let mut backoff = Backoff::default();
        for (outcome, time_limit, longest_pause) in [
            (Ok(()), 2, 1),
            (Err(AskError::Silence(Issuer)), 4, 2),
            (Err(AskError::Busy(Issuer)), 8, 4),
            (Err(AskError::Silence(Issuer)), 8, 4),
            (Err(AskError::Nobody(Issuer)), 2, 1),
            (Err(AskError::Busy(Issuer)), 4, 2),
            (Ok(()), 2, 1),
        ] {
            backoff.note(&outcome);
            assert_eq!(
                backoff.timeout(),
                Duration::from_secs(time_limit),
                "after {outcome:?}"
            );
            assert!(
                (PAUSE..=Duration::from_secs(longest_pause)).contains(&backoff.pause()),
                "after {outcome:?}"
            );
        }
    }
}
