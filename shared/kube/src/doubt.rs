//! Whether a mirror still follows the API server.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::CallError;

/// A watch that resumes does not say so. One that is still broken fails again sooner than this.
const FAILS_AGAIN_WITHIN: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Doubt {
    /// A list is under way, and nothing has gone wrong.
    Listing,
    Broken(CallError),
}

#[derive(Default)]
pub(crate) struct Currency(Mutex<State>);

#[derive(Default)]
struct State {
    is_listed: bool,
    failure: Option<(CallError, Instant)>,
}

impl Currency {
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

    pub fn doubt(&self) -> Option<Doubt> {
        let state = self.0.lock();
        let recent = state
            .failure
            .as_ref()
            .filter(|(_, when)| when.elapsed() < FAILS_AGAIN_WITHIN);
        recent
            .map(|(error, _)| Doubt::Broken(error.clone()))
            .or((!state.is_listed).then_some(Doubt::Listing))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn doubt_lasts_until_a_list_is_complete_or_failures_stop() {
        let currency = Currency::default();
        assert_eq!(currency.doubt(), Some(Doubt::Listing));
        currency.current();
        assert_eq!(currency.doubt(), None);
        currency.failed(&CallError::Unreadable);
        assert_eq!(currency.doubt(), Some(Doubt::Broken(CallError::Unreadable)));
        tokio::time::advance(FAILS_AGAIN_WITHIN).await;
        assert_eq!(currency.doubt(), None);
        currency.failed(&CallError::Status {
            code: 410,
            message: String::new(),
        });
        assert_eq!(currency.doubt(), Some(Doubt::Listing));
    }
}
