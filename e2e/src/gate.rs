//! What the gate's tests and its benchmark share.

use futures::{StreamExt, stream};
use kube::api::ListParams;
use serde_json::{Value, json};

use crate::{
    PodSpec, Sandbox,
    kinds::{NAMESPACE, SECRET},
    until,
};

pub const GATE: &str = "cluster-gate";

/// A sandbox whose namespace has opted in, as far as the API server's admission can tell.
pub async fn gated_sandbox() -> Sandbox {
    let sandbox = Sandbox::new().await;
    let labelled = json!({"metadata": {"labels": {"keyrail.dev/gate": "enabled"}}});
    sandbox
        .cluster
        .all(NAMESPACE)
        .patch(&sandbox.namespace, labelled)
        .await;
    until("the gate to be called", async || {
        is_held(&rehearse(&sandbox, needing("probe", "absent")).await)
    })
    .await;
    sandbox
}

/// Creates the Pod as a dry run.
pub async fn rehearse(sandbox: &Sandbox, mut pod: PodSpec) -> Value {
    pod.manifest["metadata"]["name"] = pod.name.into();
    let dry_run = kube::api::PostParams {
        dry_run: true,
        ..Default::default()
    };
    let request = sandbox
        .pods()
        .request
        .create(&dry_run, pod.manifest.to_string().into())
        .unwrap();
    sandbox.cluster.client.request(request).await.unwrap()
}

/// A Pod that no scheduler takes, so that releasing it costs nothing.
pub fn idle(name: impl Into<String>) -> PodSpec {
    PodSpec::new(name).with("schedulerName", "none")
}

pub fn needing(name: impl Into<String>, secret: &str) -> PodSpec {
    idle(name).volume("login", "secret", json!({"secretName": secret}))
}

pub async fn supply(sandbox: &Sandbox, secret: &str) {
    sandbox
        .objects(SECRET)
        .create(secret, json!({"stringData": {"user": "u"}}))
        .await;
}

pub fn is_held(pod: &Value) -> bool {
    pod["spec"]["schedulingGates"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|gate| gate["name"] == "keyrail.dev/needs")
}

/// The gate's condition on a Pod, or null.
pub fn condition(pod: &Value) -> &Value {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    conditions
        .find(|it| it["type"] == "keyrail.dev/NeedsMet")
        .unwrap_or(&Value::Null)
}

/// Creates Pods that are all held for `secret`.
pub async fn crowd(sandbox: &Sandbox, size: usize, secret: &str) {
    let create = async |n| {
        assert!(is_held(
            &sandbox.create(needing(format!("crowd-{n}"), secret)).await
        ))
    };
    stream::iter(0..size).for_each_concurrent(4, create).await;
}

pub async fn held_pods(sandbox: &Sandbox) -> Vec<Value> {
    sandbox
        .pods()
        .try_list(&ListParams::default().labels("keyrail.dev/held"))
        .await
        .unwrap()
}

pub async fn holds_any(sandbox: &Sandbox) -> bool {
    !sandbox
        .pods()
        .try_list(&ListParams::default().labels("keyrail.dev/held").limit(1))
        .await
        .unwrap()
        .is_empty()
}
