//! A swap that one csi-node did not signal is signalled by the next.

use keyrail_e2e::{PodSpec, Sandbox, Volume, Workload, until};
use serde_json::json;

pub async fn switch_off(csi_node: &Workload) {
    csi_node.set_variable("KEYRAIL_RELOAD", Some("false")).await;
    csi_node.replace().await;
}

/// Returns the check to run once csi-node sends signals again.
pub async fn owe_a_signal() -> impl Future<Output = ()> {
    let sandbox = Sandbox::new().await;
    let class = sandbox.copying_class(json!({"key": "old"})).await;
    let options = [("class", &*class), ("keyrail.dev/reload-signal", "SIGHUP")];
    let pod = PodSpec::new("web")
        .logging_signals()
        .inline("copy", &options);
    let pod = sandbox.create(pod).await;
    sandbox
        .event(&pod, "ReloadUnavailable", &["component `reload`"])
        .await;
    sandbox.until_logged(&pod, "main", &["ready"]).await;
    sandbox.put_source(&class, json!({"key": "new"})).await;
    until("the swap", async || {
        Volume::of(&pod, "copy").read("key") == "new"
    })
    .await;

    async move { sandbox.until_logged(&pod, "main", &["ready", "HUP"]).await }
}
