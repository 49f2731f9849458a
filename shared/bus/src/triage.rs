//! Which questions a responder takes on.
//!
//! One that tried to answer all of a crowd would answer each after its caller had gone, and so never answer any.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::Service;

/// With `LONGEST_QUESTION`, it bounds the memory that questions take.
const MAX_IN_HAND: usize = 1024;
/// For a question that carries no files.
const LONGEST_QUESTION: usize = 64 << 10;
/// How long a sealed question may wait for a core. It leaves most of a node's patience for the work and the way back.
const LONGEST_QUEUE: Duration = Duration::from_millis(500);
/// A repeat is for a replica with time to spare, since another is most likely at work on it.
const LONGEST_QUEUE_FOR_REPEAT: Duration = Duration::from_millis(20);
pub(crate) const LONGEST_WORK: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the question is over {} KiB", LONGEST_QUESTION >> 10)]
    TooLarge,
    #[error("it is busy")]
    Busy,
}

pub(crate) fn at_the_door(service: Service, length: usize, in_hand: usize) -> Result<(), Refusal> {
    if length > LONGEST_QUESTION && !matches!(service, Service::Sync | Service::Keytab) {
        return Err(Refusal::TooLarge);
    }
    if in_hand >= MAX_IN_HAND {
        Err(Refusal::Busy)
    } else {
        Ok(())
    }
}

/// A question that was let in.
pub(crate) struct Ticket {
    begin_by: Instant,
    end_by: Instant,
}

impl Ticket {
    pub(crate) fn new(service: Service, time_left: Option<Duration>, is_repeat: bool) -> Self {
        let queue = match service {
            _ if is_repeat => LONGEST_QUEUE_FOR_REPEAT,
            Service::Issue | Service::Sync | Service::Keytab => LONGEST_QUEUE,
            // These are answered from memory, which costs no more than a refusal.
            _ => LONGEST_WORK,
        };
        let now = Instant::now();
        Self {
            begin_by: now + queue,
            end_by: now + time_left.unwrap_or(LONGEST_WORK).min(LONGEST_WORK),
        }
    }

    /// The outcome of `work`, or `None` once the caller has stopped waiting.
    pub(crate) async fn run<T>(self, work: impl Future<Output = T>) -> Result<Option<T>, Refusal> {
        if Instant::now() > self.begin_by {
            return Err(Refusal::Busy);
        }
        // Not `timeout`, which would still give work that is overdue one more turn.
        tokio::select! {
            biased;
            () = sleep_until(self.end_by) => Ok(None),
            done = work => Ok(Some(done)),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{advance, sleep};

    use super::*;

    #[test]
    fn only_an_oversized_question_or_one_too_many_is_left_at_the_door() {
        for (service, length, in_hand, expected) in [
            (Service::Issue, LONGEST_QUESTION, MAX_IN_HAND - 1, Ok(())),
            (
                Service::Issue,
                LONGEST_QUESTION + 1,
                0,
                Err(Refusal::TooLarge),
            ),
            (Service::Sync, crate::MAX_MESSAGE, 0, Ok(())),
            (Service::Sync, 1, MAX_IN_HAND, Err(Refusal::Busy)),
        ] {
            assert_eq!(at_the_door(service, length, in_hand), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn no_work_is_done_for_a_question_that_queued_too_long_or_whose_caller_has_gone() {
        let millis = Duration::from_millis;
        for (time_left, is_repeat, queued, takes, expected) in [
            (Some(2000), false, 500, 1400, Ok(Some(()))),
            (Some(2000), false, 501, 0, Err(Refusal::Busy)),
            (Some(2000), true, 20, 1000, Ok(Some(()))),
            (Some(2000), true, 21, 0, Err(Refusal::Busy)),
            (Some(2000), false, 500, 1600, Ok(None)),
            (Some(100), false, 200, 0, Ok(None)),
            (Some(u64::MAX), false, 0, 11_000, Ok(None)),
            (None, false, 0, 9000, Ok(Some(()))),
        ] {
            let ticket = Ticket::new(Service::Issue, time_left.map(millis), is_repeat);
            advance(millis(queued)).await;
            let outcome = ticket.run(async { sleep(millis(takes)).await }).await;
            assert_eq!(
                outcome, expected,
                "{time_left:?}, queued for {queued} ms, taking {takes} ms"
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_gate_is_answered_from_behind_a_crowd_of_mounts() {
        let ticket = Ticket::new(Service::CanServe, Some(LONGEST_QUEUE * 3), false);
        advance(LONGEST_QUEUE * 2).await;
        assert_eq!(ticket.run(async {}).await, Ok(Some(())));
    }
}
