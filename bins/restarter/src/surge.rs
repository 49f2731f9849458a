//! Has a Deployment start a Pod's successor while the Pod still serves.
//!
//! The Pod is taken from its ReplicaSet, which then makes another. It keeps the labels that Services
//! and disruption budgets select it by. Neither the Deployment nor the ReplicaSet is written, so there
//! is no new revision, and nothing for Argo CD, Flux or an autoscaler to undo.

use k8s_openapi::api::core::v1 as core;
use keyrail_kube::{CallError, call};
use keyrail_runtime::clock;
use keyrail_volume::PodId;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

use crate::pods::Controller;

/// The label of such a Pod. Its value is the UID of the Deployment.
pub const RELEASED_FROM: &str = "keyrail.dev/released-from";
/// The annotation that says since when.
pub const RELEASED_AT: &str = "keyrail.dev/released-at";
const HASH: &str = "pod-template-hash";

/// The error is a refusal, as by an admission rule.
pub type Answer = Result<(), String>;

pub async fn release(
    client: &Client,
    pod: &PodId,
    replica_set: &Controller,
    deployment: &str,
) -> Result<Answer, CallError> {
    let owner = format!("/metadata/ownerReferences/{}", replica_set.position);
    let steps = [
        json!({"op": "test", "path": format!("{owner}/uid"), "value": replica_set.uid}),
        // It stays an owner, so the Pod goes with its Deployment, and Argo CD does not prune it.
        json!({"op": "replace", "path": format!("{owner}/controller"), "value": false}),
        json!({"op": "remove", "path": path("labels", HASH)}),
        json!({"op": "add", "path": path("labels", RELEASED_FROM), "value": deployment}),
        json!({"op": "add", "path": path("annotations", RELEASED_AT), "value": clock::now()}),
    ];
    patch(client, pod, &steps).await
}

/// The ReplicaSet then adopts it.
pub async fn give_back(
    client: &Client,
    pod: &PodId,
    replica_set: &Controller,
) -> Result<Answer, CallError> {
    // A Deployment ends the name of each ReplicaSet with its hash.
    let hash = replica_set.name.rsplit('-').next();
    let steps = [
        json!({"op": "remove", "path": path("labels", RELEASED_FROM)}),
        json!({"op": "add", "path": path("labels", HASH), "value": hash}),
    ];
    patch(client, pod, &steps).await
}

fn path(map: &str, key: &str) -> String {
    format!("/metadata/{map}/{}", key.replace('/', "~1"))
}

async fn patch(client: &Client, pod: &PodId, steps: &[Value]) -> Result<Answer, CallError> {
    let pods = Api::<core::Pod>::namespaced(client.clone(), pod.namespace.as_str());
    let is_there = [
        json!({"op": "test", "path": "/metadata/uid", "value": pod.uid}),
        json!({"op": "test", "path": "/metadata/deletionTimestamp", "value": null}),
    ];
    let steps = serde_json::from_value([&is_there, steps].concat().into());
    let patch = Patch::Json::<()>(steps.map_err(|_| CallError::Unreadable)?);
    call(async {
        match pods
            .patch_metadata(pod.name.as_str(), &PatchParams::default(), &patch)
            .await
        {
            Ok(_) => Ok(Ok(())),
            Err(kube::Error::Api(status)) if [400, 403, 404, 422].contains(&status.code) => {
                Ok(Err(status.message))
            }
            Err(error) => Err(error),
        }
    })
    .await
}
