//! A cache of TokenReview results, with a limit on how many reviews run at once.

use std::{collections::HashMap, sync::Arc, time::Duration};

use aws_lc_rs::digest::{SHA256, digest};
use keyrail_kube::CallError;
use keyrail_volume::ObjectName;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use crate::Unknown;

/// How long a token still works here after it was revoked.
const REMEMBER_FOR: Duration = Duration::from_secs(60);
/// How long a refusal is cached, so that a node with a bad token cannot flood the API server.
const REFUSE_FOR: Duration = Duration::from_secs(5);
/// While the API server cannot be asked, a token works for this long after it was last accepted.
pub const THROUGH_OUTAGE: Duration = Duration::from_secs(3600);
/// For this long after a review has failed, a question waits only `OUTAGE_TIMEOUT` for the next.
const OUTAGE_LASTS: Duration = Duration::from_secs(60);
const OUTAGE_TIMEOUT: Duration = Duration::from_millis(300);
const PRUNE_FROM: usize = 20_000;
/// When thousands of nodes reach a replica with an empty cache, more reviews at once would only
/// make each slower.
const MAX_UNDER_REVIEW: usize = 32;

type Outcome = Result<ObjectName, Unknown>;

#[derive(Default)]
struct Slot {
    last: Mutex<Option<Review>>,
    /// Locked during a review, so that a burst of mounts shares one.
    reviewing: Arc<tokio::sync::Mutex<()>>,
}

struct Review {
    at: Instant,
    outcome: Outcome,
}

impl Slot {
    /// The last outcome, if it was a refusal a moment ago or an acceptance within
    /// `accepted_within`.
    fn recall(&self, accepted_within: Duration) -> Option<Outcome> {
        let is_recent = |it: &&Review| {
            it.at.elapsed()
                < if it.outcome.is_ok() {
                    accepted_within
                } else {
                    REFUSE_FOR
                }
        };
        self.last
            .lock()
            .as_ref()
            .filter(is_recent)
            .map(|review| review.outcome.clone())
    }
}

pub(crate) struct Reviews {
    turns: Arc<Semaphore>,
    slots: Mutex<Slots>,
    /// Why and when the latest review failed, if it did.
    outage: Arc<Mutex<Option<(CallError, Instant)>>>,
}

struct Slots {
    /// By the token's digest, so that no token is kept.
    all: HashMap<Vec<u8>, Arc<Slot>>,
    prune_at: usize,
}

impl Reviews {
    pub(crate) fn new() -> Self {
        Self {
            turns: Arc::new(Semaphore::new(MAX_UNDER_REVIEW)),
            slots: Mutex::new(Slots {
                all: HashMap::new(),
                prune_at: PRUNE_FROM,
            }),
            outage: Arc::default(),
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
        let slot = self.slot(token);
        if let Some(known) = slot.recall(REMEMBER_FOR) {
            return known;
        }
        let outage = self
            .outage
            .lock()
            .clone()
            .filter(|(_, seen)| seen.elapsed() < OUTAGE_LASTS);
        let reviewed = self.review(&slot, review);
        let reviewed = match outage {
            // The API server may hang for longer than the caller waits. The review goes on in
            // the background, and so notices when the outage ends.
            Some((cause, _)) => timeout(OUTAGE_TIMEOUT, reviewed)
                .await
                .unwrap_or(Err(cause)),
            None => reviewed.await,
        };
        reviewed.unwrap_or_else(|error| {
            slot.recall(THROUGH_OUTAGE)
                .filter(|_| error.is_outage())
                .unwrap_or(Err(error.into()))
        })
    }

    async fn review<F>(
        &self,
        slot: &Arc<Slot>,
        review: impl FnOnce() -> F,
    ) -> Result<Outcome, CallError>
    where
        F: Future<Output = Result<Outcome, CallError>> + Send + 'static,
    {
        let reviewing = slot.reviewing.clone().lock_owned().await;
        if let Some(known) = slot.recall(REMEMBER_FOR) {
            return Ok(known);
        }
        let turn = self.turns.clone().acquire_owned().await;
        let (review, slot, outage) = (review(), slot.clone(), self.outage.clone());
        // Spawned so that it outlives the question. Otherwise a slow API server would be asked
        // again and again, and no result would ever be cached.
        let task = tokio::spawn(async move {
            let _held = (reviewing, turn);
            let reviewed = review.await;
            *outage.lock() = reviewed
                .clone()
                .err()
                .filter(CallError::is_outage)
                .map(|error| (error, Instant::now()));
            reviewed.inspect(|outcome| {
                *slot.last.lock() = Some(Review {
                    at: Instant::now(),
                    outcome: outcome.clone(),
                })
            })
        });
        task.await
            .map_err(|stopped| CallError::Unreachable(stopped.to_string()))?
    }

    fn slot(&self, token: &SecretString) -> Arc<Slot> {
        let key = digest(&SHA256, token.expose_secret().as_bytes())
            .as_ref()
            .to_vec();
        let Slots { all, prune_at } = &mut *self.slots.lock();
        if all.len() >= *prune_at && !all.contains_key(&key) {
            all.retain(|_, slot| {
                Arc::strong_count(slot) > 1
                    || slot.recall(THROUGH_OUTAGE).is_some_and(|it| it.is_ok())
            });
            // So that a full map is not searched again for each new token.
            *prune_at = PRUNE_FROM.max(all.len() * 2);
        }
        all.entry(key).or_default().clone()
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
        failure: Option<CallError>,
    }

    impl Slow {
        fn new() -> Self {
            Self {
                reviews: Reviews::new(),
                calls: Cell::default(),
                failure: None,
            }
        }

        async fn ask(&self, token: &str) -> Outcome {
            let outcome = self
                .failure
                .clone()
                .map_or(Ok(token.parse().map_err(|_| Unknown::Invalid)), Err);
            let review = || {
                self.calls.update(|calls| calls + 1);
                async {
                    sleep(SLOW).await;
                    outcome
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
    async fn an_outage_is_bridged_promptly_for_known_tokens_and_only_for_so_long() {
        let mut api = Slow::new();
        api.ask("node1").await.unwrap();
        advance(REMEMBER_FOR).await;
        api.failure = Some(CallError::Status {
            code: 403,
            message: String::new(),
        });
        assert!(
            api.ask("node1").await.is_err(),
            "a refused review is no outage"
        );

        let gone = CallError::Unreachable("gone".to_owned());
        api.failure = Some(gone.clone());
        assert!(api.ask("node1").await.is_ok());
        let start = Instant::now();
        assert!(api.ask("node1").await.is_ok());
        assert_eq!(api.ask("node2").await, Err(Unknown::Unchecked(gone)));
        assert_eq!(start.elapsed(), OUTAGE_TIMEOUT * 2);
        advance(THROUGH_OUTAGE).await;
        assert!(api.ask("node1").await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_map_is_pruned_only_for_a_new_token_and_keeps_the_good_ones() {
        let api = Slow::new();
        api.ask("node1").await.unwrap();
        (1..PRUNE_FROM).for_each(|number| drop(api.reviews.slot(&format!("bad {number}").into())));
        for (token, left) in [("node1", PRUNE_FROM), ("node2", 2)] {
            api.ask(token).await.unwrap();
            assert_eq!(api.reviews.slots.lock().all.len(), left);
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
