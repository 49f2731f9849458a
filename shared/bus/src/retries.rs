//! How a caller slows down while the bus or its responder is overloaded.
//!
//! A responder cannot see questions that queue inside NATS. Only their callers can make that queue
//! shorter.

use std::time::Duration;

use keyrail_runtime::Backoff;

use crate::AskError;

/// The longest is below the longest time that a responder works on a question.
const TIMEOUT: Backoff = Backoff {
    first: Duration::from_secs(2),
    longest: Duration::from_secs(8),
};
const PAUSE: Duration = Duration::from_secs(1);

/// The timeout and the pause for one question that is repeated until it is answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retries {
    /// How many answers in a row were late or said "busy".
    overloads: u32,
}

impl Retries {
    /// Backs off after a timeout or a busy responder, and resets after any other outcome.
    pub fn note<T>(&mut self, outcome: &Result<T, AskError>) {
        self.overloads = match outcome {
            Err(AskError::Silence(_) | AskError::Busy(_)) => self.overloads.saturating_add(1),
            // An outage is not made worse by questions, and its end should be noticed soon.
            _ => 0,
        };
    }

    /// How long to wait for the next answer.
    pub fn timeout(self) -> Duration {
        TIMEOUT.after(self.overloads.saturating_add(1))
    }

    /// How long to wait before asking again. Under overload, that is any time up to half of the
    /// timeout, so that callers do not all return together.
    pub fn pause(self) -> Duration {
        PAUSE
            + (self.timeout() / 2)
                .saturating_sub(PAUSE)
                .mul_f64(fastrand::f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Identity::Issuer;

    #[test]
    fn only_overload_slows_a_caller_down_and_only_so_far() {
        let mut retries = Retries::default();
        for (outcome, time_limit, longest_pause) in [
            (Ok(()), 2, 1),
            (Err(AskError::Silence(Issuer)), 4, 2),
            (Err(AskError::Busy(Issuer)), 8, 4),
            (Err(AskError::Silence(Issuer)), 8, 4),
            (Err(AskError::Nobody(Issuer)), 2, 1),
            (Err(AskError::Busy(Issuer)), 4, 2),
            (Ok(()), 2, 1),
        ] {
            retries.note(&outcome);
            assert_eq!(
                retries.timeout(),
                Duration::from_secs(time_limit),
                "after {outcome:?}"
            );
            assert!(
                (PAUSE..=Duration::from_secs(longest_pause)).contains(&retries.pause()),
                "after {outcome:?}"
            );
        }
    }
}
