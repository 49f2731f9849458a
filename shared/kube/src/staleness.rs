//! Whether a mirror still follows the API server.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::CallError;

/// How long a failure counts. A watch that resumes gives no sign of it, but one that is still
/// broken fails again sooner than this.
const FAILS_AGAIN_WITHIN: Duration = Duration::from_secs(10);

/// Why a mirror may be out of date.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Staleness {
    /// A list is under way, and nothing has gone wrong.
    Listing,
    /// The list or the watch has failed recently, with this error.
    Broken(CallError),
}

#[derive(Default)]
pub(crate) struct WatchHealth(Mutex<State>);

#[derive(Default)]
struct State {
    is_listed: bool,
    failure: Option<(CallError, Instant)>,
}

impl WatchHealth {
    pub fn listing(&self) {
        self.0.lock().is_listed = false;
    }

    pub fn current(&self) {
        *self.0.lock() = State {
            is_listed: true,
            failure: None,
        };
    }

    pub fn failed(&self, error: &CallError) {
        match error {
            CallError::Status { code: 410, .. } => self.listing(),
            _ => self.0.lock().failure = Some((error.clone(), Instant::now())),
        }
    }

    pub fn staleness(&self) -> Option<Staleness> {
        let state = self.0.lock();
        let recent = state
            .failure
            .as_ref()
            .filter(|(_, when)| when.elapsed() < FAILS_AGAIN_WITHIN);
        recent
            .map(|(error, _)| Staleness::Broken(error.clone()))
            .or((!state.is_listed).then_some(Staleness::Listing))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_mirror_is_stale_until_a_list_is_complete_or_failures_stop() {
        let health = WatchHealth::default();
        assert_eq!(health.staleness(), Some(Staleness::Listing));
        health.current();
        assert_eq!(health.staleness(), None);
        health.failed(&CallError::Unreadable);
        assert_eq!(
            health.staleness(),
            Some(Staleness::Broken(CallError::Unreadable))
        );
        tokio::time::advance(FAILS_AGAIN_WITHIN).await;
        assert_eq!(health.staleness(), None);
        health.failed(&CallError::Status {
            code: 410,
            message: String::new(),
        });
        assert_eq!(health.staleness(), Some(Staleness::Listing));
    }
}
