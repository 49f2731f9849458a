use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::{Instant, sleep};

/// Generous, because tests prove the order of events and not their speed.
pub(crate) fn patience() -> Duration {
    Duration::from_secs(
        std::env::var("KEYRAIL_E2E_PATIENCE")
            .map_or(120, |seconds| seconds.trim().parse().unwrap()),
    )
}

/// Tries until it works. At the deadline, the last error fails the test.
pub async fn eventually<T>(what: &str, attempt: impl AsyncFnMut() -> Result<T>) -> T {
    eventually_within(patience(), what, attempt).await
}

pub async fn eventually_within<T>(
    time: Duration,
    what: &str,
    mut attempt: impl AsyncFnMut() -> Result<T>,
) -> T {
    let (deadline, mut pause) = (Instant::now() + time, Duration::from_millis(10));
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) if Instant::now() > deadline => {
                panic!("gave up waiting for {what}: {error:#}")
            }
            Err(_) => sleep(pause).await,
        }
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || {
        ensure!(holds().await, "it did not happen");
        Ok(())
    })
    .await;
}

/// Far longer than a deleting Pod should take, and far shorter than a call that is held to its end.
pub async fn promptly<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), work)
        .await
        .unwrap_or_else(|_| panic!("{what} was kept waiting"))
}
