//! Remembers what the API server said of each token, and asks it about a few at a time.

use std::{collections::HashMap, sync::Arc, time::Duration};

use aws_lc_rs::digest::{SHA256, digest};
use keyrail_kube::CallError;
use keyrail_volume::ObjectName;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use tokio::{sync::Semaphore, time::Instant};

use crate::Unknown;

/// How long a token still works here after it was revoked.
const REMEMBER_FOR: Duration = Duration::from_secs(60);
/// So that a node with a bad token costs the API server no more than a call now and then.
const REFUSE_FOR: Duration = Duration::from_secs(5);
const MAX_REMEMBERED: usize = 20_000;
/// More at once would only make each slower, when thousands of nodes meet a replica that has just started.
const MAX_UNDER_REVIEW: usize = 32;

type Outcome = Result<ObjectName, Unknown>;
/// Locked during a review, so that a burst of mounts shares one.
type Slot = Arc<tokio::sync::Mutex<Option<Review>>>;

struct Review {
    at: Instant,
    outcome: Outcome,
}

impl Review {
    fn is_fresh(&self) -> bool {
        self.at.elapsed()
            < if self.outcome.is_ok() {
                REMEMBER_FOR
            } else {
                REFUSE_FOR
            }
    }
}

pub(crate) struct Reviews {
    turns: Arc<Semaphore>,
    /// By the token's digest, so that no token is kept.
    slots: Mutex<HashMap<Vec<u8>, Slot>>,
}

impl Reviews {
    pub(crate) fn new() -> Self {
        Self {
            turns: Arc::new(Semaphore::new(MAX_UNDER_REVIEW)),
            slots: Mutex::default(),
        }
    }

    pub(crate) async fn outcome<F>(
        &self,
        token: &SecretString,
        review: impl FnOnce() -> F,
    ) -> Outcome
    where
        F: Future<Output = Result<Outcome, CallError>> + Send + 'static,
    {
        let mut slot = self.slot(token).lock_owned().await;
        if let Some(known) = slot.as_ref().filter(|known| known.is_fresh()) {
            return known.outcome.clone();
        }
        let (turn, review) = (self.turns.clone().acquire_owned().await, review());
        // A review outlives its question, or a slow API server would be asked the same for ever.
        let reviewing = tokio::spawn(async move {
            let (_turn, outcome) = (turn, review.await?);
            slot.insert(Review {
                at: Instant::now(),
                outcome,
            })
            .outcome
            .clone()
        });
        reviewing
            .await
            .map_err(|stopped| CallError::Unreachable(stopped.to_string()))?
    }

    fn slot(&self, token: &SecretString) -> Slot {
        let key = digest(&SHA256, token.expose_secret().as_bytes())
            .as_ref()
            .to_vec();
        let mut slots = self.slots.lock();
        if slots.len() >= MAX_REMEMBERED {
            let is_good = |review: &Review| review.is_fresh() && review.outcome.is_ok();
            slots.retain(|_, slot| {
                slot.try_lock()
                    .map_or(true, |known| known.as_ref().is_some_and(is_good))
            });
        }
        slots.entry(key).or_default().clone()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::future::join_all;
    use tokio::time::{advance, sleep, timeout};

    use super::*;

    const SLOW: Duration = Duration::from_secs(4);

    /// An API server that takes `SLOW`, and accepts tokens that are names.
    struct Slow {
        reviews: Reviews,
        calls: Cell<usize>,
    }

    impl Slow {
        fn new() -> Self {
            Self {
                reviews: Reviews::new(),
                calls: Cell::default(),
            }
        }

        async fn ask(&self, token: &str) -> Outcome {
            let outcome = token.parse().map_err(|_| Unknown::Invalid);
            let review = || {
                self.calls.update(|calls| calls + 1);
                async {
                    sleep(SLOW).await;
                    Ok(outcome)
                }
            };
            self.reviews.outcome(&token.into(), review).await
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_outcome_is_remembered_from_its_arrival_and_a_refusal_only_briefly() {
        for (token, remembered_for) in [("node1", REMEMBER_FOR), ("made up", REFUSE_FOR)] {
            let api = Slow::new();
            let first = api.ask(token).await;
            for (wait, calls) in [
                (remembered_for - Duration::from_secs(1), 1),
                (Duration::from_secs(1), 2),
            ] {
                advance(wait).await;
                assert_eq!(
                    (api.ask(token).await, api.calls.get()),
                    (first.clone(), calls),
                    "{token}"
                );
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_review_goes_on_when_its_question_is_given_up() {
        let api = Slow::new();
        assert!(timeout(SLOW / 2, api.ask("node1")).await.is_err());
        assert_eq!((api.ask("node1").await.is_ok(), api.calls.get()), (true, 1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_from_one_node_takes_one_turn_and_only_so_many_nodes_have_one() {
        for (other_nodes, rounds) in [(MAX_UNDER_REVIEW - 1, 1), (MAX_UNDER_REVIEW, 2)] {
            let (api, start) = (Slow::new(), Instant::now());
            let others = (0..other_nodes).map(|number| format!("node{number}"));
            let tokens = Vec::from_iter(std::iter::repeat_n("busy".to_owned(), 100).chain(others));
            assert!(
                join_all(tokens.iter().map(|token| api.ask(token)))
                    .await
                    .iter()
                    .all(Result::is_ok)
            );
            assert_eq!(
                (api.calls.get(), start.elapsed()),
                (other_nodes + 1, SLOW * rounds)
            );
        }
    }
}
