//! Load shedding: which questions a responder takes on.
//!
//! Without it, an overloaded responder answers each question after its caller has given up, so no
//! caller gets an answer.

use std::{sync::Arc, time::Duration};

use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
    task::yield_now,
    time::{Instant, sleep_until},
};

use crate::Service;

/// The most questions in progress. With `LONGEST_QUESTION`, it bounds their memory.
const MAX_IN_HAND: usize = 1024;
/// The most bytes of long questions in progress. Each is in memory about three times while it is
/// worked on.
pub(crate) const MAX_BYTES_IN_HAND: usize = 24 << 20;
/// The size limit, in bytes, for a question that carries no files.
const LONGEST_QUESTION: usize = 64 << 10;
/// How long a sealed question may wait for CPU time before it is refused. It leaves most of a
/// node's timeout for the work and the reply.
const LONGEST_QUEUE: Duration = Duration::from_millis(500);
/// Only an idle replica takes a resent question, since another is probably working on it.
const LONGEST_QUEUE_FOR_REPEAT: Duration = Duration::from_millis(20);
/// A crowd of questions that can wait delays the others by about this much.
const LONGEST_QUEUE_IF_CAN_WAIT: Duration = Duration::from_millis(100);
pub(crate) const LONGEST_WORK: Duration = Duration::from_secs(10);

/// Which questions an overloaded responder refuses first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Priority {
    Repeat,
    CanWait,
    Normal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the question is over {} KiB", LONGEST_QUESTION >> 10)]
    TooLarge,
    #[error("it is busy")]
    Busy,
}

pub(crate) fn admit(service: Service, length: usize, in_hand: usize) -> Result<(), Refusal> {
    if length > LONGEST_QUESTION && !service.carries_files() {
        return Err(Refusal::TooLarge);
    }
    if in_hand >= MAX_IN_HAND {
        Err(Refusal::Busy)
    } else {
        Ok(())
    }
}

/// Takes a long question's bytes out of `room`. A short one needs none, so long ones cannot crowd
/// it out.
pub(crate) fn find_room(
    room: &Arc<Semaphore>,
    length: usize,
) -> Result<OwnedSemaphorePermit, Refusal> {
    let bytes = if length > LONGEST_QUESTION {
        length.try_into().unwrap_or(u32::MAX)
    } else {
        0
    };
    room.clone()
        .try_acquire_many_owned(bytes)
        .map_err(|_| Refusal::Busy)
}

/// Starts one request for each worker thread at a time, and yields so that the NATS reader runs.
///
/// A question's age counts from when it is read. If a row of signatures kept the reader from
/// running, questions would grow old in the socket, and then pass for new.
#[derive(Clone)]
pub(crate) struct Turns(Arc<Semaphore>);

impl Turns {
    pub(crate) fn new() -> Self {
        let threads = Handle::current().metrics().num_workers();
        Self(Arc::new(Semaphore::new(threads)))
    }

    /// The turn ends on return, so a question that goes on to wait for something holds up no other.
    pub(crate) async fn wait(&self) {
        let _turn = self.0.acquire().await;
        yield_now().await;
    }
}

/// By when the work on an admitted question must begin and end.
pub(crate) struct Deadlines {
    begin_by: Instant,
    end_by: Instant,
}

impl Deadlines {
    pub(crate) fn new(service: Service, time_left: Option<Duration>, priority: Priority) -> Self {
        let queue = match priority {
            Priority::Repeat => LONGEST_QUEUE_FOR_REPEAT,
            Priority::CanWait => LONGEST_QUEUE_IF_CAN_WAIT,
            Priority::Normal if service.is_sealed() => LONGEST_QUEUE,
            // The others are answered from memory, which costs no more than a refusal.
            Priority::Normal => LONGEST_WORK,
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
        // Not `timeout`, which would poll overdue work once more.
        tokio::select! {
            biased;
            () = sleep_until(self.end_by) => Ok(None),
            done = work => Ok(Some(done)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{future::pending, os::unix::net::UnixDatagram};

    use tokio::{
        sync::mpsc,
        time::{advance, sleep},
    };

    use super::*;

    #[test]
    fn only_an_oversized_question_or_one_too_many_is_refused_unread() {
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
            assert_eq!(admit(service, length, in_hand), expected);
        }
    }

    #[test]
    fn long_questions_are_bounded_in_bytes_and_leave_room_for_short_ones() {
        let room = Arc::new(Semaphore::new(MAX_BYTES_IN_HAND));
        let in_hand: Vec<_> = std::iter::from_fn(|| find_room(&room, 1 << 20).ok()).collect();
        assert_eq!(in_hand.len(), 24);
        assert!(find_room(&room, LONGEST_QUESTION).is_ok());
    }

    #[tokio::test]
    async fn the_connection_is_read_between_the_questions_of_a_crowd() {
        const CROWD: usize = 50;
        let (peer, connection) = UnixDatagram::pair().unwrap();
        connection.set_nonblocking(true).unwrap();
        let connection = tokio::net::UnixDatagram::from_std(connection).unwrap();
        let (events, mut log) = mpsc::unbounded_channel();
        let (peer, turns) = (Arc::new(peer), Turns::new());
        for _ in 0..CROWD {
            let (peer, turns, events) = (peer.clone(), turns.clone(), events.clone());
            tokio::spawn(async move {
                turns.wait().await;
                peer.send(b"?").unwrap();
                events.send("work").unwrap();
                pending::<()>().await;
            });
        }
        tokio::spawn(async move {
            while connection.recv(&mut [0]).await.is_ok() {
                events.send("read").unwrap();
            }
        });

        let mut unread = 0;
        for _ in 0..2 * CROWD {
            unread += if log.recv().await == Some("work") {
                1
            } else {
                -1
            };
            assert!(unread <= 2, "the reader is {unread} questions behind");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn no_work_is_done_for_a_question_that_queued_too_long_or_whose_caller_has_gone() {
        use Priority::{CanWait, Normal, Repeat};

        let millis = Duration::from_millis;
        for (time_left, priority, queued, takes, expected) in [
            (Some(2000), Normal, 500, 1400, Ok(Some(()))),
            (Some(2000), Normal, 501, 0, Err(Refusal::Busy)),
            (Some(2000), Repeat, 20, 1000, Ok(Some(()))),
            (Some(2000), Repeat, 21, 0, Err(Refusal::Busy)),
            (Some(2000), CanWait, 100, 1000, Ok(Some(()))),
            (Some(2000), CanWait, 101, 0, Err(Refusal::Busy)),
            (Some(2000), Normal, 500, 1600, Ok(None)),
            (Some(100), Normal, 200, 0, Ok(None)),
            (Some(u64::MAX), Normal, 0, 11_000, Ok(None)),
            (None, Normal, 0, 9000, Ok(Some(()))),
        ] {
            let deadlines = Deadlines::new(Service::Issue, time_left.map(millis), priority);
            advance(millis(queued)).await;
            let outcome = deadlines.run(async { sleep(millis(takes)).await }).await;
            assert_eq!(
                outcome, expected,
                "{time_left:?}, {priority:?}, queued for {queued} ms, taking {takes} ms"
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_gate_is_answered_from_behind_a_crowd_of_mounts() {
        let deadlines =
            Deadlines::new(Service::CanServe, Some(LONGEST_QUEUE * 3), Priority::Normal);
        advance(LONGEST_QUEUE * 2).await;
        assert_eq!(deadlines.run(async {}).await, Ok(Some(())));
    }
}
