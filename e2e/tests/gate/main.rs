//! cluster-gate, as installed.
#![cfg(test)]

mod callers;
mod outages;
mod pods;
mod policies;
mod postgres;
mod rewrites;
mod rolls;
mod workloads;

use std::{
    io::Write,
    process::{Command, Stdio},
};

use keyrail_e2e::{
    PodSpec, Sandbox, Undo,
    gate::{condition, is_held},
    kinds::{CREATION_GATE, Kind},
    name, text, unique,
};
use serde_json::{Value, json};

/// Runs `kubectl create`. Either way, the result is what it wrote to its standard error.
fn create(namespace: &str, kind: Kind, name: &str, mut object: Value) -> Result<String, String> {
    (
        object["apiVersion"],
        object["kind"],
        object["metadata"]["name"],
    ) = (kind.0.into(), kind.1.into(), name.into());
    let mut command = Command::new("kubectl");
    command.args(["create", "--validate=false", "-n", namespace, "-f", "-"]);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(object.to_string().as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    if output.status.success() {
        Ok(said)
    } else {
        Err(said)
    }
}

#[track_caller]
fn assert_says(said: &str, words: &[&str]) {
    assert!(
        words.iter().all(|word| said.contains(word)),
        "{words:?} is not all in: {said}"
    );
}

/// A Deployment, StatefulSet or ReplicaSet of such Pods.
fn workload(pod: PodSpec, replicas: usize) -> Value {
    let labels = json!({"app": pod.name});
    let template = json!({"metadata": {"labels": labels}, "spec": pod.manifest["spec"]});
    json!({"spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}})
}

/// Waits until the Pod's condition has all of `words`, and returns the Pod, which must still be
/// held.
async fn explained(sandbox: &Sandbox, pod: &str, words: &[&str]) -> Value {
    let says = |pod: &Value| {
        words
            .iter()
            .all(|word| text(&condition(pod)["message"]).contains(word))
    };
    let pod = sandbox
        .pods()
        .until(pod, &format!("to say {words:?}"), says)
        .await;
    assert!(
        is_held(&pod) && condition(&pod)["status"] == "False",
        "{pod}"
    );
    pod
}

async fn released(sandbox: &Sandbox, pod: &str) -> Value {
    sandbox
        .pods()
        .until(pod, "to be released", |pod| !is_held(pod))
        .await
}

/// Creates a CreationGate for the sandbox's namespace, and waits for the reason of its condition.
async fn policy(sandbox: &Sandbox, mut spec: Value, reason: &str) -> String {
    spec["namespaces"] = json!([sandbox.namespace]);
    let gate = sandbox
        .create_cluster_wide(CREATION_GATE, &unique("gate"), json!({"spec": spec}))
        .await;
    let has_reason = |gate: &Value| gate["status"]["conditions"][0]["reason"] == reason;
    name(
        &sandbox
            .cluster
            .all(CREATION_GATE)
            .until(name(&gate), reason, has_reason)
            .await,
    )
    .to_owned()
}
