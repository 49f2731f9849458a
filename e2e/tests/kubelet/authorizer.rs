use keyrail_e2e::{Cluster, FakeNode, PodSpec, Sandbox, kinds::POD};
use keyrail_kube::CallError;
use kube::api::ListParams;
use serde_json::json;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_nodes_token_reads_only_that_nodes_pods() {
    let sandbox = Sandbox::new().await;
    let (admin, node) = (&sandbox.cluster, FakeNode::start(&sandbox.cluster).await);
    let own = sandbox
        .create(PodSpec::new("own").on(&node.name).inline("tls", &[]))
        .await;
    sandbox.create(PodSpec::new("foreign").on("node2")).await;
    let pods_for = async |token: &str| {
        Cluster::with(admin.kubeconfig(&admin.address(), Some(token)))
            .await
            .within(&sandbox.namespace, POD)
    };
    let on = |node: &str| ListParams::default().fields(&format!("spec.nodeName={node}"));
    let is_denied = |outcome: Result<(), CallError>| {
        matches!(outcome, Err(CallError::Status { code: 403, .. }))
    };

    let pods = pods_for(&node.api_token).await;
    assert_eq!(pods.try_list(&on(&node.name)).await.unwrap().len(), 1);
    pods.get("own").await;
    assert!(is_denied(pods.try_get("foreign").await.map(drop)));
    for params in [
        ListParams::default(),
        on("node2"),
        ListParams::default().fields("metadata.name=foreign"),
    ] {
        assert!(is_denied(pods.try_list(&params).await.map(drop)));
    }
    // A patch would answer with the whole Pod.
    pods.try_patch("foreign", json!({})).await.unwrap_err();
    let of_no_node = pods_for(&admin.token("csi-node", json!({})).await).await;
    assert!(is_denied(
        of_no_node.try_list(&on(&node.name)).await.map(drop)
    ));
    node.mount(&own, "tls").publish().await.check().unwrap();
}
