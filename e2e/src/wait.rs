use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::{Instant, sleep, timeout};

/// Generous, because tests prove the order of events and not their speed.
pub(crate) fn patience() -> Duration {
    Duration::from_secs(
        std::env::var("KEYRAIL_E2E_PATIENCE")
            .map_or(120, |seconds| seconds.trim().parse().unwrap()),
    )
}

const USUAL_PAUSE: Duration = Duration::from_millis(200);

/// Tries until it works. At the deadline, the last error fails the test.
///
/// A long wait tries less often, down to once a second, since many tries start a program.
pub async fn eventually<T>(what: &str, attempt: impl AsyncFnMut() -> Result<T>) -> T {
    try_for(patience(), Duration::from_secs(1), what, attempt).await
}

/// The same at a steady pace, for tries that also check something.
pub async fn eventually_within<T>(
    time: Duration,
    what: &str,
    attempt: impl AsyncFnMut() -> Result<T>,
) -> T {
    try_for(time, USUAL_PAUSE, what, attempt).await
}

async fn try_for<T>(
    time: Duration,
    longest_pause: Duration,
    what: &str,
    mut attempt: impl AsyncFnMut() -> Result<T>,
) -> T {
    let (began, mut pause) = (Instant::now(), Duration::from_millis(10));
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) if began.elapsed() > time => panic!("gave up waiting for {what}: {error:#}"),
            Err(_) => sleep(pause).await,
        }
        pause = (pause * 2).min((began.elapsed() / 10).clamp(USUAL_PAUSE, longest_pause));
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || {
        ensure!(holds().await, "it did not happen");
        Ok(())
    })
    .await;
}

/// For an answer that Keyrail owes at once, such as to the call of a deleting Pod. It leaves room
/// for busy cores, and none for a request on the bus to time out (2 s) and be sent again (1 s).
pub async fn promptly<T>(what: &str, work: impl Future<Output = T>) -> T {
    within(Duration::from_secs(3), what, work).await
}

/// For what also takes the kubelet, a controller or a new process. It is far shorter than a call
/// that is held to its end.
pub async fn soon<T>(what: &str, work: impl Future<Output = T>) -> T {
    within(Duration::from_secs(30), what, work).await
}

async fn within<T>(time: Duration, what: &str, work: impl Future<Output = T>) -> T {
    let outcome = timeout(time, work).await;
    outcome.unwrap_or_else(|_| panic!("{what} was kept waiting for {time:?}"))
}
