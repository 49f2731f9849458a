//! A secret store's provider plugin as a DaemonSet, and a node that it does not reach.

use std::path::Path;

use serde_json::{Value, json};

use crate::kubectl;

/// Where csi-node looks for providers.
pub const SOCKETS: &str = "/var/run/secrets-store-csi-providers";

/// Taints `node2`, until this is dropped.
pub struct Dedicated;

impl Dedicated {
    pub fn taint() -> Self {
        kubectl("taint --overwrite node node2 dedicated=db:NoSchedule").unwrap();
        Self
    }

    pub fn tolerations(&self) -> Value {
        json!([{"key": "dedicated", "value": "db", "effect": "NoSchedule"}])
    }
}

impl Drop for Dedicated {
    fn drop(&mut self) {
        let _ = kubectl("taint node node2 dedicated-");
    }
}

/// With no tolerations, as the providers' charts install them. The container also gets the node's
/// `more_paths`.
pub fn daemon_set(mut pod: Value, more_paths: &[&str]) -> Value {
    let paths = || {
        [SOCKETS, "/var/lib/kubelet/pods"]
            .into_iter()
            .chain(more_paths.iter().copied())
            .enumerate()
    };
    let volume = |(n, path)| json!({"name": format!("host-{n}"), "hostPath": {"path": path}});
    let mount = |(n, path)| json!({"name": format!("host-{n}"), "mountPath": path, "mountPropagation": "HostToContainer"});
    pod["volumes"] = paths().map(volume).collect();
    pod["containers"][0]["volumeMounts"] = paths().map(mount).collect();
    pod["terminationGracePeriodSeconds"] = 1.into();
    let labels = json!({"app": "provider"});
    json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}})
}

/// `test-provider`, called `name`, with the folder that it serves.
pub fn test_daemon_set(name: &str, store: &Path) -> Value {
    let container = json!({
        "name": "provider",
        "image": "localhost/test-provider:dev",
        "args": [format!("{SOCKETS}/{name}.sock")],
        "securityContext": {"runAsUser": 0},
    });
    let pod = json!({"containers": [container], "nodeSelector": {"kubernetes.io/os": "linux"}});
    daemon_set(pod, &[store.to_str().unwrap()])
}

/// So that it runs wherever store-sync may, also while a test has tainted a node.
pub fn everywhere(mut daemon_set: Value) -> Value {
    daemon_set["spec"]["template"]["spec"]["tolerations"] =
        json!([{"key": "dedicated", "operator": "Exists"}]);
    daemon_set
}
