//! How a caller slows down while the bus or its responder is overloaded.
//!
//! A responder cannot see questions that queue inside NATS. Only their callers can make that queue shorter.

use std::time::Duration;

use crate::AskError;

const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_secs(1);
/// Patience stays within the longest that a responder works on a question.
const SLOWEST: u32 = 4;

/// For one thing that is asked for until it comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pace {
    slowdown: u32,
}

impl Default for Pace {
    fn default() -> Self {
        Self { slowdown: 1 }
    }
}

impl Pace {
    pub fn note<T>(&mut self, outcome: &Result<T, AskError>) {
        self.slowdown = match outcome {
            Err(AskError::Silence(_) | AskError::Busy(_)) => (self.slowdown * 2).min(SLOWEST),
            // An outage is not made worse by questions, and its end should be noticed soon.
            _ => 1,
        };
    }

    pub fn patience(self) -> Duration {
        PATIENCE * self.slowdown
    }

    /// Before the next question. It is spread out, so that a crowd does not return together.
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
        let mut pace = Pace::default();
        for (outcome, patience, longest_pause) in [
            (Ok(()), 2, 1),
            (Err(AskError::Silence(Issuer)), 4, 2),
            (Err(AskError::Busy(Issuer)), 8, 4),
            (Err(AskError::Silence(Issuer)), 8, 4),
            (Err(AskError::Nobody(Issuer)), 2, 1),
            (Err(AskError::Busy(Issuer)), 4, 2),
            (Ok(()), 2, 1),
        ] {
            pace.note(&outcome);
            assert_eq!(
                pace.patience(),
                Duration::from_secs(patience),
                "after {outcome:?}"
            );
            assert!(
                (PAUSE..=Duration::from_secs(longest_pause)).contains(&pace.pause()),
                "after {outcome:?}"
            );
        }
    }
}
