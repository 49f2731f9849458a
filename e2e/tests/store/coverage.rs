use keyrail_api::{
    coverage::{AUTOSCALER_STARTUP_TAINT, STARTUP_TAINT},
    secrets_store::DRIVER,
};
use keyrail_e2e::{
    Cluster, SYSTEM,
    kinds::{Kind, NODE},
};
use serde_json::{Value, json};

use crate::scene::{Scene, consumer};

const CSI_NODE: Kind = Kind("storage.k8s.io/v1", "CSINode", "csinodes");

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_node_keeps_its_start_up_taint_and_its_pods_are_warned_until_its_drivers_are_registered()
{
    let scene = Scene::new(Value::Null).await;
    let (cluster, node) = (&scene.sandbox.cluster, scene.node.name.as_str());
    let taints = [STARTUP_TAINT, AUTOSCALER_STARTUP_TAINT, "other"]
        .map(|key| json!({"key": key, "effect": "NoSchedule"}));
    let labels = json!({"pool": node});
    cluster
        .all(NODE)
        .patch(
            node,
            json!({"metadata": {"labels": labels}, "spec": {"taints": taints}}),
        )
        .await;
    let has = |node: &Value, key: &str| {
        node["spec"]["taints"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["key"] == key)
    };
    let drivers = |names: &[&str]| json!({"spec": {"drivers": names.iter().map(|name| json!({"name": name, "nodeID": node})).collect::<Vec<_>>()}});
    scene
        .sandbox
        .create_cluster_wide(CSI_NODE, node, drivers(&[keyrail_volume::DRIVER]))
        .await;
    let (pod, _) = scene.pod("landed", "answer").await;
    scene
        .sandbox
        .event(
            &pod,
            "NodeNotCovered",
            &[
                node,
                "lacks driver secrets-store.csi.k8s.io",
                "not registered",
            ],
        )
        .await;
    assert!(has(&cluster.all(NODE).get(node).await, STARTUP_TAINT));

    cluster
        .all(CSI_NODE)
        .patch(node, drivers(&[keyrail_volume::DRIVER, DRIVER]))
        .await;
    let lifted = cluster
        .all(NODE)
        .until(node, "to lose the taint", |it| !has(it, STARTUP_TAINT))
        .await;
    assert!(!has(&lifted, AUTOSCALER_STARTUP_TAINT) && has(&lifted, "other"));

    // No scheduler has this name, so the Pods stay without a node.
    let unplaced = |name, selector| {
        let pod =
            consumer(name, json!({"secretProviderClass": name})).with("schedulerName", "none");
        pod.with("nodeSelector", selector)
            .with("tolerations", json!([{"operator": "Exists"}]))
    };
    scene
        .classes()
        .create("absent", scene.store.class("absent", Value::Null))
        .await;
    let served = scene.sandbox.create(unplaced("app", Value::Null)).await;
    let stuck = scene.sandbox.create(unplaced("absent", labels)).await;
    let words = [
        "no node that the Pod may run on",
        node,
        "lacks provider absent",
        "no DaemonSet",
    ];
    scene.sandbox.event(&stuck, "NodeNotCovered", &words).await;
    assert_eq!(scene.sandbox.events(&served).await, []);

    for (account, words) in [
        ("provisioner", "provisioner may only remove"),
        ("store-sync", "cannot patch resource"),
    ] {
        let token = cluster.token(account, json!({})).await;
        let nodes = Cluster::with(cluster.kubeconfig(&cluster.address(), Some(&token)))
            .await
            .all(NODE);
        for patch in [
            json!({"spec": {"taints": null}}),
            json!({"metadata": {"labels": {SYSTEM: "true"}}}),
        ] {
            let refusal = nodes.try_patch(node, patch).await.unwrap_err().to_string();
            assert!(refusal.contains(words), "{refusal}");
        }
    }
}
