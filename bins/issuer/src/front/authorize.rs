//! Which node asks, and whether the Pod that it names is its own to ask for.

use std::sync::Arc;

use keyrail_api::pod::PodFacts;
use keyrail_caller::Callers;
use keyrail_volume::{Notice, ObjectName, PodId, Reason};
use secrecy::SecretString;

use crate::{backend::NotServed, context::Context, rate_limit::RateLimits};

pub struct Authenticator {
    context: Arc<Context>,
    callers: Callers,
}

impl Authenticator {
    pub fn new(context: Arc<Context>, namespace: &str, node_account: &ObjectName) -> Self {
        Self {
            callers: Callers::new(context.client.clone(), namespace, node_account),
            context,
        }
    }

    /// The node that the token speaks for.
    pub async fn node_of(&self, token: &SecretString) -> Result<ObjectName, NotServed> {
        self.node_within(&self.context.rate_limits, token).await
    }

    /// The same for a caller whose questions count against other limits than csi-node's.
    pub async fn node_within(
        &self,
        limits: &RateLimits,
        token: &SecretString,
    ) -> Result<ObjectName, NotServed> {
        let node = self.callers.node_of(token).await;
        let node = node.map_err(|cause| NotServed::Waiting(cause.into()))?;
        let charged = limits.charge_node(&node);
        charged.map(|()| node).map_err(NotServed::Waiting)
    }

    /// The Pod, provided that it is on that node. A cached one that is not `is_current` is read
    /// again.
    pub async fn pod_on(
        &self,
        node: &ObjectName,
        pod: &PodId,
        is_current: impl Fn(&PodFacts) -> bool,
    ) -> Result<Arc<PodFacts>, NotServed> {
        let found = self
            .context
            .pods
            .find(pod, is_current)
            .await
            .map_err(|cause| {
                NotServed::Waiting(Notice::of(
                    Reason::Unavailable,
                    format_args!("the issuer cannot read the Pod: {cause}"),
                ))
            })?;
        match found.filter(|pod| pod.node.as_ref() == Some(node)) {
            Some(pod) => Ok(pod),
            // One answer for "absent" and "elsewhere", so that a node learns nothing about
            // other nodes.
            None => Err(NotServed::Refused(forbidden(&format!(
                "no such Pod is on node {node}"
            )))),
        }
    }
}

pub fn forbidden(cause: &str) -> Notice {
    Notice::new("Forbidden", cause)
}
