//! The Eviction API, and what its answers mean.

use k8s_openapi::api::core::v1::Pod;
use keyrail_kube::{CallError, call};
use keyrail_volume::PodId;
use kube::{Api, Client, api::PostParams, core::Status};
use serde_json::json;

#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    Evicted,
    /// The Pod has gone already, or another has its name.
    Gone,
    /// A disruption budget or an admission rule forbids it, for this reason.
    Blocked(String),
}

/// Evicts exactly this Pod, and never a successor of the same name.
pub async fn evict(client: &Client, pod: &PodId) -> Result<Answer, CallError> {
    let pods = Api::<Pod>::namespaced(client.clone(), pod.namespace.as_str());
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    });
    call(async {
        let params = PostParams::default();
        match pods
            .create_subresource::<_, Status>("eviction", pod.name.as_str(), &params, &eviction)
            .await
        {
            Ok(_) => Ok(Answer::Evicted),
            Err(kube::Error::Api(status)) => refusal(&status).ok_or(kube::Error::Api(status)),
            Err(error) => Err(error),
        }
    })
    .await
}

/// `None` for a failure that says nothing about the Pod, such as the API server's own throttling.
fn refusal(status: &Status) -> Option<Answer> {
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    match (
        status.code,
        causes.find(|cause| cause.reason == "DisruptionBudget"),
    ) {
        (404 | 409, _) => Some(Answer::Gone),
        (_, Some(budget)) => Some(Answer::Blocked(budget.message.clone())),
        (400 | 403 | 422, _) => Some(Answer::Blocked(status.message.clone())),
        // Only the message tells these from any other internal error.
        _ if ["PodDisruptionBudget", "webhook"]
            .iter()
            .any(|word| status.message.contains(word)) =>
        {
            Some(Answer::Blocked(status.message.clone()))
        }
        _ => None,
    }
}
