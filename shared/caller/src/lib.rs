//! Authenticates a csi-node: a TokenReview of its token says which node is asking.

#![warn(missing_docs)]
// The simulation runs this crate, so it reads the time from `keyrail_runtime::clock`.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod reviews;

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use keyrail_kube::{CallError, call};
use keyrail_messages::issue::AUDIENCE;
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{Api, Client, api::PostParams};
use secrecy::{ExposeSecret, SecretString};

use crate::reviews::Reviews;

pub use crate::reviews::THROUGH_OUTAGE;

const NODE_NAME: &str = "authentication.kubernetes.io/node-name";

/// Why the caller's node is not known.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unknown {
    /// The TokenReview itself failed, so the token may be good.
    #[error("the node's token cannot be checked: {0}")]
    Unchecked(#[from] CallError),
    /// The API server rejects the token, or does not confirm its audience.
    #[error(
        "the node's token has expired, or is not for the audience {AUDIENCE}: check the token volume of its DaemonSet"
    )]
    Invalid,
    /// The token belongs to another user than the expected one, which is given.
    #[error(
        "the token is not one of {0}: check the flag that names that ServiceAccount, such as --node-service-account"
    )]
    OtherAccount(String),
    /// The token does not name exactly one valid node.
    #[error(
        "the node's token names no node: it must be bound to its Pod, on Kubernetes 1.32 or later"
    )]
    NoNode,
}

impl From<Unknown> for Notice {
    fn from(cause: Unknown) -> Self {
        match &cause {
            Unknown::Unchecked(error) if error.is_outage() => {
                Self::new(Reason::ApiServerUnavailable, cause)
            }
            _ => Self::new(Reason::NodeNotAuthenticated, cause),
        }
    }
}

/// Maps tokens to node names, with a cache in front of the API server.
pub struct Callers {
    api: Api<TokenReview>,
    account: String,
    reviews: Reviews,
}

impl Callers {
    /// Accepts only tokens of the ServiceAccount `account` in `namespace`.
    pub fn new(client: Client, namespace: &str, account: &ObjectName) -> Self {
        let account = format!("system:serviceaccount:{namespace}:{account}");
        Self {
            api: Api::all(client),
            account,
            reviews: Reviews::new(),
        }
    }

    /// The node that `token` is bound to. An accepted token is cached for a minute, or for
    /// [`THROUGH_OUTAGE`] while the API server is down.
    pub async fn node_of(&self, token: &SecretString) -> Result<ObjectName, Unknown> {
        let ask = || {
            let (api, token, account) = (self.api.clone(), token.clone(), self.account.clone());
            async move { Ok(judge(review(&api, &token).await?, &account)) }
        };
        self.reviews.outcome(token, ask).await
    }
}

async fn review(
    api: &Api<TokenReview>,
    token: &SecretString,
) -> Result<TokenReviewStatus, CallError> {
    let spec = TokenReviewSpec {
        token: Some(token.expose_secret().to_owned()),
        audiences: Some(vec![AUDIENCE.to_owned()]),
    };
    let review = call(api.create(
        &PostParams::default(),
        &TokenReview {
            spec,
            ..TokenReview::default()
        },
    ))
    .await?;
    Ok(review.status.unwrap_or_default())
}

fn judge(status: TokenReviewStatus, account: &str) -> Result<ObjectName, Unknown> {
    // An authenticator that knows nothing of audiences says "authenticated" and lists none.
    if status.authenticated != Some(true)
        || !status
            .audiences
            .iter()
            .flatten()
            .any(|audience| audience == AUDIENCE)
    {
        return Err(Unknown::Invalid);
    }
    let user = status
        .user
        .filter(|user| user.username.as_deref() == Some(account));
    let extra = user
        .ok_or_else(|| Unknown::OtherAccount(account.to_owned()))?
        .extra
        .unwrap_or_default();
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
            (
                true,
                vec![AUDIENCE],
                "ours",
                vec!["node1"],
                Ok("node1".parse().unwrap()),
            ),
            (
                false,
                vec![AUDIENCE],
                "ours",
                vec!["node1"],
                Err(Unknown::Invalid),
            ),
            (true, vec![], "ours", vec!["node1"], Err(Unknown::Invalid)),
            (
                true,
                vec![AUDIENCE],
                "theirs",
                vec!["node1"],
                Err(Unknown::OtherAccount("ours".into())),
            ),
            (true, vec![AUDIENCE], "ours", vec![], Err(Unknown::NoNode)),
        ] {
            let user = json!({"username": username, "extra": {NODE_NAME: nodes}});
            let status =
                json!({"authenticated": authenticated, "audiences": audiences, "user": user});
            assert_eq!(
                judge(serde_json::from_value(status.clone()).unwrap(), "ours"),
                expected,
                "{status}"
            );
        }
    }
}
