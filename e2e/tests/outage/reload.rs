//! A reload signal that csi-node owes when it stops.

use keyrail_e2e::{PodSpec, Sandbox, Volume, Workload, until};
use serde_json::json;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_swap_that_one_csi_node_did_not_signal_is_signalled_by_the_next() {
    let sandbox = Sandbox::new().await;
    let csi_node = Workload::new(&sandbox.cluster, "csi-node");
    let class = sandbox.copying_class(json!({"key": "old"})).await;
    let switch = async |value| {
        csi_node.set_variable("KEYRAIL_RELOAD", Some(value)).await;
        csi_node.until_settled().await;
    };
    switch("false").await;
    let options = [("class", &*class), ("keyrail.dev/reload-signal", "SIGHUP")];
    let pod = sandbox
        .create(
            PodSpec::new("web")
                .logging_signals()
                .inline("copy", &options),
        )
        .await;
    sandbox
        .event(&pod, "ReloadUnavailable", &["component `reload`"])
        .await;
    sandbox.until_logged(&pod, "main", &["ready"]).await;
    sandbox.put_source(&class, json!({"key": "new"})).await;
    until("the swap", async || {
        Volume::of(&pod, "copy").read("key") == "new"
    })
    .await;

    switch("true").await;
    sandbox.until_logged(&pod, "main", &["ready", "HUP"]).await;
}
