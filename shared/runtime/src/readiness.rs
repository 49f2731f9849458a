use std::{fmt, sync::Arc};

use parking_lot::Mutex;

/// Readiness as a set of named checks, so that a probe can say what is pending.
#[derive(Clone, Default)]
pub struct Readiness(Arc<Mutex<Vec<Check>>>);

impl Readiness {
    /// Adds a check, which is pending until it is told otherwise.
    pub fn check(&self, name: impl Into<String>) -> Check {
        let check = Check::detached(name);
        self.require(&check);
        check
    }

    /// Makes readiness depend on an existing check.
    pub fn require(&self, check: &Check) {
        self.0.lock().push(check.clone());
    }

    /// A line for each check that does not pass. With none, the server is ready.
    pub fn pending(&self) -> Vec<String> {
        let checks = self.0.lock();
        let lines = checks
            .iter()
            .filter_map(|check| Some(format!("{}: {}", check.0.name, check.cause()?)));
        if checks.is_empty() {
            vec![STARTING.to_owned()]
        } else {
            lines.collect()
        }
    }
}

const STARTING: &str = "starting";

/// A named condition that either passes or is pending for a reason. Each change is logged, once.
#[derive(Clone)]
pub struct Check(Arc<State>);

struct State {
    name: String,
    cause: Mutex<Option<String>>,
}

impl Check {
    /// A check that readiness does not depend on.
    pub fn detached(name: impl Into<String>) -> Self {
        Self(Arc::new(State {
            name: name.into(),
            cause: Mutex::new(Some(STARTING.to_owned())),
        }))
    }

    /// Marks the check as passing.
    pub fn pass(&self) {
        if self.0.cause.lock().take().is_some() {
            tracing::info!("{}: ready", self.0.name);
        }
    }

    /// Marks the check as pending. A readiness probe that depends on it shows `cause`.
    pub fn pend(&self, cause: impl fmt::Display) {
        let cause = cause.to_string();
        if self.0.cause.lock().replace(cause.clone()).as_ref() != Some(&cause) {
            tracing::warn!("{}: {cause}", self.0.name);
        }
    }

    /// Passes on `Ok`, and is pending with the error as its cause otherwise.
    pub fn report(&self, outcome: Result<(), impl fmt::Display>) {
        outcome.map_or_else(|cause| self.pend(cause), |()| self.pass());
    }

    /// Whether it has not had its first outcome yet.
    pub fn is_starting(&self) -> bool {
        self.0.cause.lock().as_deref() == Some(STARTING)
    }

    /// Why the check is pending, or `None` if it passes.
    pub fn cause(&self) -> Option<String> {
        self.0.cause.lock().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readiness_lists_what_is_pending() {
        let readiness = Readiness::default();
        assert_eq!(readiness.pending(), ["starting"]);
        let (bus, pods) = (readiness.check("bus"), readiness.check("pods"));
        bus.pend("no identity");
        assert_eq!(readiness.pending(), ["bus: no identity", "pods: starting"]);
        bus.pass();
        pods.pass();
        assert!(readiness.pending().is_empty());
    }
}
