//! Workloads with Reloader's annotations.

use keyrail_e2e::{
    Cluster, Sandbox,
    gate::GATE,
    kinds::{CONFIG_MAP, DAEMON_SET, DEPLOYMENT, Kind, SECRET, STATEFUL_SET},
    syncs::{following, until_all_have, until_recorded},
};
use serde_json::{Value, json};

use crate::assert_says;

pub fn rolled_at(workload: &Value) -> &Value {
    &workload["spec"]["template"]["metadata"]["annotations"]["keyrail.dev/rolled-at"]
}

/// A Deployment with no Pods, which follows the key `key` of the Secret of its own name.
pub async fn recorded(sandbox: &Sandbox, name: &str) -> Value {
    sandbox
        .objects(SECRET)
        .create(name, json!({"stringData": {"key": "1"}}))
        .await;
    let mut deployment = following(name, name, "key");
    deployment["spec"]["replicas"] = 0.into();
    sandbox.objects(DEPLOYMENT).create(name, deployment).await;
    until_recorded(sandbox, DEPLOYMENT, name).await
}

pub async fn set(sandbox: &Sandbox, secret: &str, key: &str, value: &str) {
    sandbox
        .objects(SECRET)
        .patch(secret, json!({"stringData": {key: value}}))
        .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn each_kind_rolls_for_a_key_that_it_uses_and_not_while_one_is_missing() {
    let sandbox = Sandbox::new().await;
    let bystander = recorded(&sandbox, "bystander").await;
    sandbox
        .objects(SECRET)
        .create("db", json!({"stringData": {"key": "first"}}))
        .await;
    sandbox
        .objects(CONFIG_MAP)
        .create("settings", json!({"data": {"level": "info"}}))
        .await;
    let kinds: [(Kind, &str); 2] = [(STATEFUL_SET, "stateful"), (DAEMON_SET, "daemon")];
    let mut workloads = Vec::new();
    for (kind, name) in kinds {
        let mut workload = following(name, "db", "key");
        workload["spec"]["template"]["spec"]["containers"][0]["envFrom"] =
            json!([{"configMapRef": {"name": "settings"}}]);
        sandbox.objects(kind).create(name, workload).await;
    }
    for (kind, name) in kinds {
        until_all_have(&sandbox, name, 1, "first").await;
        workloads.push(until_recorded(&sandbox, kind, name).await);
    }

    set(&sandbox, "bystander", "unused", "2").await;
    sandbox
        .objects(SECRET)
        .patch("db", json!({"data": {"key": null}}))
        .await;
    sandbox
        .objects(CONFIG_MAP)
        .patch("settings", json!({"data": {"level": "debug"}}))
        .await;
    for (workload, (kind, name)) in workloads.iter().zip(kinds) {
        sandbox
            .event(workload, "RollHeld", &["Secret db lacks the key key"])
            .await;
        assert!(rolled_at(&sandbox.objects(kind).get(name).await).is_null());
    }
    set(&sandbox, "db", "key", "second").await;
    for (workload, (_, name)) in workloads.iter().zip(kinds) {
        let said = sandbox
            .event(
                workload,
                "Rolled",
                &["key key of Secret db", "key level of ConfigMap settings"],
            )
            .await;
        assert!(!said.contains("second"), "{said}");
        until_all_have(&sandbox, name, 1, "second").await;
    }
    assert_eq!(
        sandbox.objects(DEPLOYMENT).get("bystander").await["spec"],
        bystander["spec"]
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn it_can_change_nothing_of_a_workload_but_its_two_annotations() {
    let sandbox = Sandbox::new().await;
    let (cluster, mut plain) = (&sandbox.cluster, recorded(&sandbox, "web").await);
    sandbox
        .objects(DEPLOYMENT)
        .create("plain", json!({"spec": plain["spec"].take()}))
        .await;
    let token = cluster.token(GATE, json!({})).await;
    let taken_over = Cluster::with(cluster.kubeconfig(&cluster.address(), Some(&token))).await;
    let deployments = taken_over.within(&sandbox.namespace, DEPLOYMENT);
    let of_pods = |part: Value| json!({"spec": {"template": part}});
    let roll = of_pods(json!({"metadata": {"annotations": {"keyrail.dev/rolled-at": "now"}}}));
    for (name, patch, words) in [
        ("plain", roll.clone(), "Reloader's annotations"),
        ("web", json!({"spec": {"replicas": 1}}), "workload's spec"),
        ("web", json!({"spec": {"paused": true}}), "workload's spec"),
        (
            "web",
            of_pods(json!({"spec": {"serviceAccountName": "other"}})),
            "workload's spec",
        ),
        (
            "web",
            of_pods(json!({"metadata": {"labels": {"a": "b"}}})),
            "workload's spec",
        ),
        (
            "web",
            of_pods(json!({"metadata": {"annotations": {"a": "b"}}})),
            "workload's spec",
        ),
        (
            "web",
            json!({"metadata": {"annotations": {"a": "b"}}}),
            "workload's metadata",
        ),
        (
            "web",
            json!({"metadata": {"finalizers": ["a.example/b"]}}),
            "workload's metadata",
        ),
    ] {
        assert_says(
            &deployments
                .try_patch(name, patch)
                .await
                .unwrap_err()
                .to_string(),
            &[words],
        );
    }
    deployments.patch("web", roll).await;
}
