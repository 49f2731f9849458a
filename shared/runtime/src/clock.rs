//! The time of day. Servers read it here, so that a simulation can steer it.
//!
//! Durations are timed with `tokio::time`, whose clock a simulation pauses. Chance comes from
//! `fastrand`, whose generator a simulation seeds.

use std::{cell::RefCell, time::Duration};

use jiff::Timestamp;
use tokio::{
    sync::watch,
    task::JoinError,
    time::{Instant, sleep},
};

/// Timers stand still while a machine is suspended, and the time of day does not.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

thread_local! {
    static SIMULATED: RefCell<Option<watch::Sender<Origin>>> = const { RefCell::new(None) };
}

/// The time of day at one instant of tokio's clock.
#[derive(Clone, Copy)]
struct Origin(Instant, Timestamp);

/// The time of day.
pub fn now() -> Timestamp {
    SIMULATED.with_borrow(|simulated| match simulated {
        None => Timestamp::now(),
        Some(origin) => {
            let Origin(instant, time) = *origin.borrow();
            time + instant.elapsed()
        }
    })
}

/// Waits until a time of day, even if the clock is set meanwhile or the machine is suspended.
pub async fn sleep_until(time: Timestamp) {
    let mut origin = SIMULATED.with_borrow(|it| it.as_ref().map(watch::Sender::subscribe));
    while let Ok(left) = Duration::try_from(time.duration_since(now()))
        && !left.is_zero()
    {
        let skipped = async { origin.as_mut()?.changed().await.ok() };
        tokio::select! {
            () = sleep(left.min(LONGEST_SLEEP)) => {}
            Some(()) = skipped => {}
        }
    }
}

/// Runs `work` on a thread that may block. A simulation runs it in place, since its clock and its
/// seed belong to one thread.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, JoinError> {
    if SIMULATED.with_borrow(Option::is_some) {
        return Ok(work());
    }
    tokio::task::spawn_blocking(work).await
}

/// While this lives, the time of day on this thread follows tokio's clock.
pub struct Simulated(());

impl Simulated {
    /// Starts the time of day at `time`.
    pub fn start(time: Timestamp) -> Self {
        SIMULATED.set(Some(watch::Sender::new(Origin(Instant::now(), time))));
        Self(())
    }

    /// Moves the time of day on, and leaves tokio's clock where it is, as a suspension does.
    pub fn skip(time: Duration) {
        SIMULATED.with_borrow(|origin| {
            if let Some(origin) = origin {
                origin.send_modify(|origin| origin.1 += time);
            }
        });
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        SIMULATED.take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[tokio::test(start_paused = true)]
    async fn a_sleep_ends_at_its_time_of_day_whatever_is_skipped() {
        for (skipped, slept) in [(0, 3600), (600, 3000), (7200, 10)] {
            let (_clock, began) = (Simulated::start(Timestamp::UNIX_EPOCH), Instant::now());
            let skip = async {
                sleep(Duration::from_secs(10)).await;
                Simulated::skip(Duration::from_secs(skipped));
            };
            tokio::join!(sleep_until(Timestamp::UNIX_EPOCH + HOUR), skip);
            assert_eq!(began.elapsed().as_secs(), slept, "{skipped} s skipped");
            assert_eq!(now().as_second().unsigned_abs(), skipped + slept);
        }
        assert!(now() > Timestamp::UNIX_EPOCH + HOUR * 24 * 365);
    }
}
