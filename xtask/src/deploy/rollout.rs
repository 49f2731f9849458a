//! Waits for a namespace's workloads, and explains the ones that do not come up.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::command::Run;
use crate::kubectl::{Kubectl, is_ready, name_of};
use crate::wait;

/// Waits until every workload runs only its latest Pods, and they are ready.
pub fn await_rollout(kubectl: &Kubectl, namespace: &str) -> Result<()> {
    let mut announced = Vec::new();
    wait::until(&format!("the workloads in {namespace}"), || {
        let objects =
            kubectl.list(&["-n", namespace, "daemonsets,deployments,statefulsets,pods"])?;
        let pending: Vec<_> = objects
            .iter()
            .filter(|object| !is_settled(object))
            .map(|object| {
                format!(
                    "{} {}",
                    object["kind"].as_str().unwrap_or_default(),
                    name_of(object)
                )
            })
            .collect();
        if !pending.is_empty() && pending != announced {
            eprintln!("Waiting for {}", pending.join(", "));
            announced.clone_from(&pending);
        }
        ensure!(pending.is_empty(), "not rolled out: {}", pending.join(", "));
        Ok(())
    })
    .inspect_err(|_| report(kubectl, namespace))
}

fn is_settled(object: &Value) -> bool {
    let status = &object["status"];
    let (wanted, counts) = match object["kind"].as_str() {
        // An old Pod that is still stopping could answer a test in the new one's place.
        Some("Pod") => return object["metadata"]["deletionTimestamp"].is_null(),
        Some("DaemonSet") => (
            &status["desiredNumberScheduled"],
            [
                "currentNumberScheduled",
                "updatedNumberScheduled",
                "numberReady",
            ],
        ),
        _ => (
            &object["spec"]["replicas"],
            ["replicas", "updatedReplicas", "readyReplicas"],
        ),
    };
    let number = |value: &Value| value.as_u64().unwrap_or(0);
    status["observedGeneration"] == object["metadata"]["generation"]
        && counts
            .iter()
            .all(|count| number(&status[count]) == number(wanted))
}

/// Prints the Pods, the warnings, and the last words of each Pod that is not ready.
pub fn report(kubectl: &Kubectl, namespace: &str) {
    let show = |args: &[&str]| {
        eprintln!("\n$ kubectl -n {namespace} {}", args.join(" "));
        let output = kubectl
            .command(&["-n", namespace, "--request-timeout=30s"])
            .args(args)
            .read();
        eprintln!(
            "{}",
            output.unwrap_or_else(|error| error.to_string()).trim_end()
        );
    };
    show(&["get", "pods", "--output=wide"]);
    show(&["events", "--types=Warning"]);
    let pods = kubectl.list(&["-n", namespace, "pods"]).unwrap_or_default();
    for pod in pods.iter().filter(|pod| !is_ready(pod)) {
        show(&["logs", name_of(pod), "--all-containers", "--tail=20"]);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn deployment_settles_when_only_ready_new_pods_are_left() {
        for (observed, replicas, updated, ready, settled) in [
            (2, 2, 2, 2, true),
            (1, 2, 2, 2, false),
            (2, 3, 2, 2, false),
            (2, 2, 1, 2, false),
            (2, 2, 2, 1, false),
        ] {
            let deployment = json!({
                "kind": "Deployment",
                "metadata": { "generation": 2 },
                "spec": { "replicas": 2 },
                "status": {
                    "observedGeneration": observed,
                    "replicas": replicas,
                    "updatedReplicas": updated,
                    "readyReplicas": ready,
                },
            });
            assert_eq!(is_settled(&deployment), settled, "{deployment}");
        }
    }

    #[test]
    fn new_daemon_set_and_stopping_pod_are_pending() {
        assert!(!is_settled(
            &json!({ "kind": "DaemonSet", "metadata": { "generation": 1 } })
        ));
        assert!(!is_settled(
            &json!({ "kind": "Pod", "metadata": { "deletionTimestamp": "now" } })
        ));
    }
}
