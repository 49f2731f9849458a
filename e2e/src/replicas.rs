//! Workloads whose Pods are labelled `app=<name>`, and those Pods' comings and goings.

use anyhow::ensure;
use jiff::Timestamp;
use kube::api::ListParams;
use serde_json::{Value, json};

use crate::{PodSpec, Sandbox, eventually, is_ready, kinds::Kind, name, uid, until};

pub fn template(app: &str, pod: PodSpec) -> Value {
    let mut template = pod.manifest;
    template["metadata"]["labels"]["app"] = app.into();
    template
}

pub async fn workload(
    sandbox: &Sandbox,
    kind: Kind,
    app: &str,
    replicas: usize,
    pod: PodSpec,
) -> Value {
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": {"app": app}}, "template": template(app, pod)});
    sandbox
        .objects(kind)
        .create(app, json!({"spec": spec}))
        .await
}

pub async fn pods_of(sandbox: &Sandbox, app: &str) -> Vec<Value> {
    sandbox
        .pods()
        .try_list(&ListParams::default().labels(&format!("app={app}")))
        .await
        .unwrap()
}

pub fn is_serving(pod: &Value) -> bool {
    is_ready(pod) && pod["metadata"]["deletionTimestamp"].is_null()
}

pub async fn until_serving(sandbox: &Sandbox, app: &str, replicas: usize) -> Vec<Value> {
    eventually(&format!("{replicas} Pods of {app}"), async || {
        let pods = pods_of(sandbox, app).await;
        ensure!(
            pods.len() == replicas && pods.iter().all(is_serving),
            "there are {}",
            pods.len()
        );
        Ok(pods)
    })
    .await
}

pub async fn make_overdue(sandbox: &Sandbox, pod: &Value) {
    let annotations = json!({"restarter.stackable.tech/expires-at.test": Timestamp::now()});
    sandbox
        .pods()
        .patch(name(pod), json!({"metadata": {"annotations": annotations}}))
        .await;
}

pub async fn is_still_there(sandbox: &Sandbox, pod: &Value) -> bool {
    let now = sandbox.pods().try_get(name(pod)).await;
    now.is_ok_and(|now| uid(&now) == uid(pod) && now["metadata"]["deletionTimestamp"].is_null())
}

pub async fn until_evicted(sandbox: &Sandbox, pod: &Value) {
    until(&format!("Pod {} to be evicted", name(pod)), async || {
        !is_still_there(sandbox, pod).await
    })
    .await;
}
