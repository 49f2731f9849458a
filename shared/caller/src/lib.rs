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
use tokio::{sync::OnceCell, time::Instant};

const NODE_NAME: &str = "authentication.kubernetes.io/node-name";
/// How long a token still works here after it was revoked.
const REMEMBER_FOR: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 20_000;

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

struct Review {
    since: Instant,
    /// A burst of mounts shares one call.
    node: Arc<OnceCell<ObjectName>>,
}

pub struct Callers {
    reviews: Api<TokenReview>,
    account: String,
    /// By the token's digest, so that no token is kept.
    remembered: Mutex<HashMap<Vec<u8>, Review>>,
}

impl Callers {
    pub fn new(client: Client, namespace: &str, account: &ObjectName) -> Self {
        let account = format!("system:serviceaccount:{namespace}:{account}");
        Self { reviews: Api::all(client), account, remembered: Mutex::default() }
    }

    pub async fn node_of(&self, token: &SecretString) -> Result<ObjectName, Unknown> {
        self.slot(token).get_or_try_init(|| self.review(token)).await.cloned()
    }

    fn slot(&self, token: &SecretString) -> Arc<OnceCell<ObjectName>> {
        let key = digest(&SHA256, token.expose_secret().as_bytes()).as_ref().to_vec();
        let is_fresh = |review: &Review| review.since.elapsed() < REMEMBER_FOR;
        let mut remembered = self.remembered.lock();
        if let Some(review) = remembered.get(&key).filter(|review| is_fresh(review)) {
            return review.node.clone();
        }
        if remembered.len() >= MAX_REMEMBERED {
            remembered.retain(|_, review| is_fresh(review) && review.node.initialized());
        }
        remembered.entry(key).insert_entry(Review { since: Instant::now(), node: Arc::default() }).get().node.clone()
    }

    async fn review(&self, token: &SecretString) -> Result<ObjectName, Unknown> {
        let spec = TokenReviewSpec {
            token: Some(token.expose_secret().to_owned()),
            audiences: Some(vec![AUDIENCE.to_owned()]),
        };
        let review =
            call(self.reviews.create(&PostParams::default(), &TokenReview { spec, ..TokenReview::default() })).await?;
        judge(review.status.unwrap_or_default(), &self.account)
    }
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
