use keyrail_e2e::{FakeNode, PodSpec, Sandbox, audit, kinds::NODE, text, unique, until};
use serde_json::json;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn no_pod_is_listed_until_the_node_is_known_and_then_only_its_own() {
    let sandbox = Sandbox::new().await;
    let mut node = FakeNode::without_driver(&sandbox.cluster).await;
    let (mark, host) = (audit::Mark::now(), unique("host"));
    node.launch(&["--host-name", &host.to_uppercase()]);
    node.driver()
        .until_it_says(
            "/readyz",
            &format!("no Node has the label kubernetes.io/hostname={host}"),
        )
        .await;
    let requests_for = |resource: &str| {
        let calls = mark
            .calls_from(&node.name)
            .into_iter()
            .filter(|call| call["objectRef"]["resource"] == resource);
        calls
            .map(|call| text(&call["requestURI"]).to_owned())
            .collect::<Vec<_>>()
    };
    until("the watch of Nodes", async || {
        requests_for("nodes")
            .iter()
            .any(|uri| uri.contains("watch=true"))
    })
    .await;
    assert!(requests_for("pods").is_empty() && !node.socket().exists());

    sandbox
        .cluster
        .all(NODE)
        .patch(
            &node.name,
            json!({"metadata": {"labels": {"kubernetes.io/hostname": host}}}),
        )
        .await;
    node.driver()
        .until_it_says("/readyz", "the kubelet has not called yet")
        .await;
    until("the watch of Pods", async || {
        requests_for("pods")
            .iter()
            .any(|uri| uri.contains("watch=true"))
    })
    .await;
    let selector = format!("fieldSelector=spec.nodeName%3D{}", node.name);
    assert!(
        requests_for("pods")
            .iter()
            .all(|uri| uri.contains(&selector))
    );
    let pod = sandbox
        .create(
            PodSpec::new("web")
                .on(&node.name)
                .inline("tls", &[("scope", "node")]),
        )
        .await;
    assert_eq!(
        node.mount(&pod, "tls").publish().await.names()[0],
        format!("DNS:{}", node.name)
    );
}
