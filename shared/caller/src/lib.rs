//! Which node is asking, according to the API server.

use std::{collections::HashMap, sync::Arc, time::Duration};

use aws_lc_rs::digest::{SHA256, digest};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use keyrail_bus::issue::AUDIENCE;
use keyrail_kube::{CallError, call};
use keyrail_volume::ObjectName;
use kube::{Api, Client, api::PostParams};
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use tokio::{
    sync::{OnceCell, Semaphore},
    time::Instant,
};

const NODE_NAME: &str = "authentication.kubernetes.io/node-name";
/// How long a token still works here after it was revoked.
const REMEMBER_FOR: Duration = Duration::from_secs(60);
/// So that a node with a bad token costs the API server no more than a call now and then.
const REFUSE_FOR: Duration = Duration::from_secs(5);
const MAX_REMEMBERED: usize = 20_000;
/// More at once would only make each slower, when thousands of nodes meet a replica that has just started.
const MAX_UNDER_REVIEW: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unknown {
    #[error("csi-node's token cannot be checked: {0}")]
    Unchecked(#[from] CallError),
    #[error(
        "csi-node's token has expired, or is not for the audience {AUDIENCE}: check the token volume of its DaemonSet"
    )]
    Invalid,
    #[error("the token is not one of {0}: check --node-service-account")]
    OtherAccount(String),
    #[error("csi-node's token names no node: it must be bound to its Pod, on Kubernetes 1.32 or later")]
    NoNode,
}

/// A burst of mounts shares one call.
type Outcome = Arc<OnceCell<Result<ObjectName, Unknown>>>;

struct Review {
    since: Instant,
    outcome: Outcome,
}

impl Review {
    fn is_fresh(&self) -> bool {
        self.since.elapsed() < if matches!(self.outcome.get(), Some(Err(_))) { REFUSE_FOR } else { REMEMBER_FOR }
    }
}

pub struct Callers {
    reviews: Api<TokenReview>,
    account: String,
    turns: Arc<Semaphore>,
    /// By the token's digest, so that no token is kept.
    remembered: Mutex<HashMap<Vec<u8>, Review>>,
}

impl Callers {
    pub fn new(client: Client, namespace: &str, account: &ObjectName) -> Self {
        let account = format!("system:serviceaccount:{namespace}:{account}");
        Self {
            reviews: Api::all(client),
            account,
            turns: Arc::new(Semaphore::new(MAX_UNDER_REVIEW)),
            remembered: Mutex::default(),
        }
    }

    pub async fn node_of(&self, token: &SecretString) -> Result<ObjectName, Unknown> {
        let outcome = self.slot(token);
        if let Some(known) = outcome.get() {
            return known.clone();
        }
        let turn = self.turns.clone().acquire_owned().await;
        let (reviews, token, account) = (self.reviews.clone(), token.clone(), self.account.clone());
        // A review outlives its question, or a slow API server would be asked the same for ever.
        let reviewing = tokio::spawn(async move {
            let _turn = turn;
            let review = || async { Ok::<_, CallError>(judge(review(&reviews, &token).await?, &account)) };
            outcome.get_or_try_init(review).await?.clone()
        });
        reviewing.await.map_err(|stopped| CallError::Unreachable(stopped.to_string()))?
    }

    fn slot(&self, token: &SecretString) -> Outcome {
        let key = digest(&SHA256, token.expose_secret().as_bytes()).as_ref().to_vec();
        let mut remembered = self.remembered.lock();
        if let Some(review) = remembered.get(&key).filter(|review| review.is_fresh()) {
            return review.outcome.clone();
        }
        if remembered.len() >= MAX_REMEMBERED {
            remembered.retain(|_, review| review.is_fresh() && matches!(review.outcome.get(), Some(Ok(_))));
        }
        let outcome = Outcome::default();
        remembered.insert(key, Review { since: Instant::now(), outcome: outcome.clone() });
        outcome
    }
}

async fn review(reviews: &Api<TokenReview>, token: &SecretString) -> Result<TokenReviewStatus, CallError> {
    let spec =
        TokenReviewSpec { token: Some(token.expose_secret().to_owned()), audiences: Some(vec![AUDIENCE.to_owned()]) };
    let review = call(reviews.create(&PostParams::default(), &TokenReview { spec, ..TokenReview::default() })).await?;
    Ok(review.status.unwrap_or_default())
}

fn judge(status: TokenReviewStatus, account: &str) -> Result<ObjectName, Unknown> {
    // An authenticator that knows nothing of audiences says "authenticated" and lists none.
    if status.authenticated != Some(true) || !status.audiences.iter().flatten().any(|audience| audience == AUDIENCE) {
        return Err(Unknown::Invalid);
    }
    let user = status.user.filter(|user| user.username.as_deref() == Some(account));
    let extra = user.ok_or_else(|| Unknown::OtherAccount(account.to_owned()))?.extra.unwrap_or_default();
    match extra.get(NODE_NAME).map(Vec::as_slice) {
        Some([node]) => node.parse().map_err(|_| Unknown::NoNode),
        _ => Err(Unknown::NoNode),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_refusal_is_remembered_too_but_only_briefly() {
        let reviews = [Ok("node1".parse().unwrap()), Err(Unknown::Invalid)]
            .map(|outcome| Review { since: Instant::now(), outcome: Arc::new(outcome.into()) });
        for (wait, are_fresh) in
            [(Duration::ZERO, [true, true]), (REFUSE_FOR, [true, false]), (REMEMBER_FOR, [false, false])]
        {
            tokio::time::advance(wait).await;
            assert_eq!(reviews.each_ref().map(Review::is_fresh), are_fresh);
        }
    }

    #[test]
    fn only_a_node_bound_token_of_our_account_and_audience_names_a_node() {
        for (authenticated, audiences, username, nodes, expected) in [
            (true, vec![AUDIENCE], "ours", vec!["node1"], Ok("node1".parse().unwrap())),
            (false, vec![AUDIENCE], "ours", vec!["node1"], Err(Unknown::Invalid)),
            (true, vec![], "ours", vec!["node1"], Err(Unknown::Invalid)),
            (true, vec![AUDIENCE], "theirs", vec!["node1"], Err(Unknown::OtherAccount("ours".into()))),
            (true, vec![AUDIENCE], "ours", vec![], Err(Unknown::NoNode)),
        ] {
            let user = json!({"username": username, "extra": {NODE_NAME: nodes}});
            let status = json!({"authenticated": authenticated, "audiences": audiences, "user": user});
            assert_eq!(judge(serde_json::from_value(status.clone()).unwrap(), "ours"), expected, "{status}");
        }
    }
}
