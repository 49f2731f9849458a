//! Replicas that are down for good, with Kubernetes' own controllers. They are on a node that has no
//! kubelet, so the tests say how they are.

use jiff::{SignedDuration, Timestamp};
use keyrail_e2e::{
    FakeNode, PodSpec, Sandbox, eventually,
    kinds::{DAEMON_SET, Kind, STATEFUL_SET},
    name,
    replicas::{is_serving, is_still_there, make_overdue, pods_of, until_evicted, workload},
};
use serde_json::json;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn no_pod_of_a_stateful_set_goes_while_one_below_it_is_broken() {
    let sandbox = Sandbox::new().await;
    let (node, pods) = (
        FakeNode::without_driver(&sandbox.cluster).await,
        sandbox.pods(),
    );
    let tolerant = PodSpec::new("").with("tolerations", json!([{"operator": "Exists"}]));
    workload(&sandbox, STATEFUL_SET, "db", 4, tolerant.on(&node.name)).await;
    let report = async |name: &str, is_ready: &str| {
        pods.until(name, "to be made", |_| true).await;
        let since = format!("{:.0}", Timestamp::now() - SignedDuration::from_mins(11));
        let ready = json!({"type": "Ready", "status": is_ready, "lastTransitionTime": since});
        pods.patch_status(name, json!({"phase": "Running", "conditions": [ready]}))
            .await
    };
    for name in ["db-0", "db-1", "db-2", "db-3"] {
        report(name, "True").await;
    }
    report("db-0", "False").await;
    let second = pods.get("db-2").await;
    make_overdue(&sandbox, &second).await;
    sandbox
        .event(
            &second,
            "RestartDelayed",
            &["would not replace it while Pod db-0"],
        )
        .await;
    assert!(is_still_there(&sandbox, &second).await);
    report("db-0", "True").await;
    until_evicted(&sandbox, &second).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_daemon_sets_pod_that_is_stuck_on_a_dead_node_holds_up_no_other() {
    let sandbox = Sandbox::new().await;
    let dead = FakeNode::without_driver(&sandbox.cluster).await;
    let term = |node: &str| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    let required = json!({"nodeSelectorTerms": [term("node1"), term(&dead.name)]});
    let pod = PodSpec::new("agent")
        .with("nodeSelector", json!(null))
        .with("tolerations", json!([{"operator": "Exists"}]))
        .with(
            "affinity",
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}),
        );
    sandbox
        .objects(DAEMON_SET)
        .create("agent", pod.workload())
        .await;
    let pods = eventually("a Pod on each node", async || {
        let pods = pods_of(&sandbox, "agent").await;
        anyhow::ensure!(pods.len() == 2 && pods.iter().any(is_serving), "{pods:?}");
        Ok(pods)
    })
    .await;
    let (live, stuck): (Vec<_>, Vec<_>) = pods.iter().partition(|it| is_serving(it));
    // The scheduler puts nothing on a node that reports no room.
    let binding = json!({"target": {"kind": "Node", "name": dead.name}});
    let bindings = sandbox.objects(Kind("v1", "Binding", "bindings"));
    bindings.create(name(stuck[0]), binding).await;
    sandbox.pods().delete(name(stuck[0])).await;
    make_overdue(&sandbox, live[0]).await;
    sandbox
        .event(live[0], "RestartDelayed", &["still terminating"])
        .await;
    until_evicted(&sandbox, live[0]).await;
    assert!(sandbox.pods().exists(name(stuck[0])).await);
}
