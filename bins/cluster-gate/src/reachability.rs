//! Whether the API server can call the gate. Most webhooks fail open, so nothing else would show
//! that it cannot.

use std::time::Duration;

use keyrail_api::gate::probe::{self, Obstacle, Outcome};
use keyrail_kube::call;
use keyrail_runtime::{Backoff, Check};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{gate::Gate, policy::GatePolicy};

const PROBE_EVERY: Duration = Duration::from_secs(30);
/// After probes that did not reach the gate.
const RETRY: Backoff = Backoff {
    first: Duration::from_secs(1),
    longest: PROBE_EVERY,
};
/// However fast CreationGates change.
const MIN_PAUSE: Duration = Duration::from_millis(200);
/// One call may fail just because a replica was stopping.
const FAILURES_TO_REPORT: u32 = 2;

/// The names and generations of the CreationGates.
type Policies = Vec<(String, i64)>;

#[derive(Default)]
pub struct Reachability(Mutex<State>);

#[derive(Default)]
struct State {
    /// Failed calls since the last one that was answered.
    failures: u32,
    obstacle: Option<Obstacle>,
    /// Those that existed before the last probe that did not fail.
    probed_for: Policies,
}

impl State {
    fn record(&mut self, outcome: &Outcome, policies: &Policies) {
        match outcome {
            Outcome::Unreachable { obstacle, .. } => {
                self.failures = self.failures.saturating_add(1);
                self.obstacle = (self.failures >= FAILURES_TO_REPORT).then_some(*obstacle);
            }
            Outcome::Reached => {
                *self = Self {
                    probed_for: policies.clone(),
                    ..Self::default()
                }
            }
            // A gate that may not probe must not leave every CreationGate without a status.
            Outcome::Inconclusive(_) => self.probed_for.clone_from(policies),
        }
    }

    fn verdict(&self, name: &str, generation: i64) -> Option<Result<(), Obstacle>> {
        let mut probed = self.probed_for.iter();
        let was_probed = probed.any(|it| it.0 == name && it.1 == generation);
        self.obstacle.map(Err).or(was_probed.then_some(Ok(())))
    }
}

impl Reachability {
    /// `None` until a probe that is newer than `policy` has told.
    pub fn verdict(&self, policy: &GatePolicy) -> Option<Result<(), Obstacle>> {
        self.0.lock().verdict(&policy.name, policy.generation)
    }

    /// Probes for ever: on a timer, and when a CreationGate is new or has a new spec.
    pub async fn run(&self, gate: &Gate, changed: &Notify) {
        let logged = Check::detached("calls from the API server");
        let policies = || -> Policies {
            let usable = gate.usable().into_iter();
            usable.map(|it| (it.name.clone(), it.generation)).collect()
        };
        let mut changes = gate.policies.changes();
        let mut retries = 0_u32;
        loop {
            let before = policies();
            let outcome = Outcome::of(call(probe::send(&gate.client, &gate.namespace)).await);
            let (failures, obstacle) = {
                let mut state = self.0.lock();
                state.record(&outcome, &before);
                (state.failures, state.obstacle)
            };
            gate.metrics.unreachable.set(obstacle.is_some().into());
            changed.notify_one();
            match &outcome {
                Outcome::Reached => logged.pass(),
                Outcome::Unreachable { obstacle, error } => {
                    let advice = obstacle.advice(gate.webhook_port);
                    logged.pend(format_args!("{advice} ({error})"));
                }
                Outcome::Inconclusive(cause) => logged.pend(format_args!("not probed: {cause}")),
            }

            retries = match outcome {
                Outcome::Reached => 0,
                Outcome::Unreachable { .. } if failures <= FAILURES_TO_REPORT => 1,
                _ => retries.saturating_add(1),
            };
            let pause = match retries {
                0 => PROBE_EVERY,
                _ => RETRY.after(retries),
            };
            sleep(MIN_PAUSE).await;
            let new_policy = async {
                while policies().iter().all(|it| before.contains(it)) {
                    changes.any().await;
                }
            };
            let _ = timeout(pause, new_policy).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_failures_in_a_row_are_reported_until_a_call_is_answered() {
        let failed = &Outcome::Unreachable {
            obstacle: Obstacle::Network,
            error: String::new(),
        };
        let (reached, unknown) = (&Outcome::Reached, &Outcome::Inconclusive(String::new()));
        let (in_force, unreachable) = (Some(Ok(())), Some(Err(Obstacle::Network)));
        for (outcomes, expected) in [
            (vec![], None),
            (vec![reached], in_force),
            (vec![unknown], in_force),
            (vec![failed], None),
            (vec![failed, failed], unreachable),
            (vec![failed, reached, failed], in_force),
            (vec![reached, failed, failed, unknown], unreachable),
            (vec![failed, failed, reached], in_force),
        ] {
            let mut state = State::default();
            for outcome in &outcomes {
                state.record(outcome, &vec![("gate".to_owned(), 1)]);
            }
            assert_eq!(state.verdict("gate", 1), expected, "{outcomes:?}");
            // A newer spec waits for a probe of its own.
            assert_eq!(state.verdict("gate", 2), expected.filter(Result::is_err));
        }
    }
}
