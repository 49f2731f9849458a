//! What the drivers that Keyrail replaces leave in a cluster, and the command that takes over.

use std::path::Path;

use keyrail_volume::DRIVER;
use serde_json::{Value, json};

use crate::{Cluster, SYSTEM, kinds::CSI_DRIVER, kubectl, plugin, state_file};

pub fn old_driver(name: &str, mode: &str) -> Value {
    let spec =
        json!({"attachRequired": false, "podInfoOnMount": true, "volumeLifecycleModes": [mode]});
    json!({"apiVersion": CSI_DRIVER.0, "kind": CSI_DRIVER.1, "metadata": {"name": name}, "spec": spec})
}

/// Labelled as that chart does, and a DaemonSet has the folder of its socket. The Pods only sleep,
/// and ignore SIGTERM.
pub fn old_workload(kind: &str, chart: &str) -> Value {
    let labels = json!({"app.kubernetes.io/name": chart});
    let mut pod = json!({"containers": [{"name": "old", "image": "localhost/busybox:dev", "command": ["sleep", "infinity"]}]});
    if kind == "DaemonSet" {
        let folder = if chart == "secret-operator" {
            DRIVER
        } else {
            "csi-secrets-store"
        };
        pod["volumes"] = json!([{"name": "socket", "hostPath": {"path": format!("/var/lib/kubelet/plugins/{folder}/")}}]);
    }
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": chart, "labels": labels}, "spec": spec})
}

/// Removes csi-node, and puts the CSIDriver as secret-operator has it in the place of ours.
pub async fn put_back_old_driver(cluster: &Cluster) {
    kubectl(&format!(
        "-n {SYSTEM} delete daemonset csi-node --cascade=foreground"
    ))
    .unwrap();
    let drivers = cluster.all(CSI_DRIVER);
    drivers.delete(DRIVER).await;
    drivers
        .create(DRIVER, old_driver(DRIVER, "Persistent"))
        .await;
}

/// Runs `migrate` with the dev overlay, and returns its status and output.
pub async fn try_migrate(backup: &Path, more: &str) -> (i32, String) {
    let (overlay, backup) = (state_file("kustomize"), backup.display());
    plugin::run(&format!(
        "migrate -k {} --save-cas {backup} -o json {more}",
        overlay.display()
    ))
    .await
}

/// Returns the report.
pub async fn migrate(backup: &Path, more: &str) -> Value {
    let (status, output) = try_migrate(backup, more).await;
    assert!(status < 2, "{output}");
    // Its progress follows the report.
    serde_json::Deserializer::from_str(&output)
        .into_iter()
        .next()
        .unwrap()
        .unwrap()
}
