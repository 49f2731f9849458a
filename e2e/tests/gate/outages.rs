//! The gate stopped, and the gate unable to read.

use std::process::Command;

use keyrail_e2e::{
    SYSTEM, Sandbox, Workload,
    gate::{GATE, condition, gated_sandbox, is_held, needing, rehearse, supply},
    kinds::{CONFIG_MAP, DEPLOYMENT, Kind, POD},
    name, output,
    syncs::RECORD,
    until,
};
use serde_json::json;

use crate::{
    Undo, assert_says, explained, policy, released,
    rolls::{recorded, rolled_at, set},
};

const CLUSTER_ROLE: Kind = Kind(
    "rbac.authorization.k8s.io/v1",
    "ClusterRole",
    "clusterroles",
);
const ROLE: &str = "keyrail-cluster-gate";

/// The manual's way to release every Pod with kubectl, for one namespace.
fn documented_release(namespace: &str) -> String {
    let manual = include_str!("../../../docs/gate.md");
    let block = manual
        .split("```sh\n")
        .find(|block| block.starts_with("kubectl get pods -A -l keyrail.dev/held -o json"));
    block
        .unwrap()
        .split("```")
        .next()
        .unwrap()
        .replace("-A", &format!("-n {namespace}"))
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn what_appears_while_the_gate_is_down_releases_its_pod_afterwards() {
    let (sandbox, by_binary, by_kubectl) =
        tokio::join!(gated_sandbox(), gated_sandbox(), gated_sandbox());
    let require = json!([{"kind": "Secret", "name": "login"}]);
    let strict = json!({"kinds": [{"kind": "ConfigMap"}], "require": require, "action": "Deny", "whenUnavailable": "Deny"});
    policy(&sandbox, strict, "InForce").await;
    for (place, pod, secret) in [
        (&sandbox, "web", "login"),
        (&sandbox, "stays", "absent"),
        (&by_binary, "web", "a"),
        (&by_kubectl, "web", "a"),
    ] {
        place.create(needing(pod, secret)).await;
        explained(place, pod, &["does not exist"]).await;
    }

    let gate = Workload::new(&sandbox.cluster, GATE);
    let restart = Undo::new(&["scale", "-n", SYSTEM, "deployment", GATE, "--replicas=2"]);
    gate.scale(0).await;
    supply(&sandbox, "login").await;
    assert!(!is_held(
        &rehearse(&sandbox, needing("unchecked", "absent")).await
    ));
    assert_says(
        &sandbox
            .objects(CONFIG_MAP)
            .try_create("map", json!({}))
            .await
            .unwrap_err()
            .to_string(),
        &["failed calling"],
    );

    let said = output(Command::new(GATE).args(["release", "-n", &by_binary.namespace])).unwrap();
    assert_eq!(
        said,
        format!(
            "released {}/web\nheld Pods released: 1\n",
            by_binary.namespace
        )
    );
    // The second time, no Pod is held.
    for _ in 0..2 {
        output(Command::new("sh").args(["-ec", &documented_release(&by_kubectl.namespace)]))
            .unwrap();
    }
    assert!(
        !is_held(&by_binary.pods().get("web").await)
            && !is_held(&by_kubectl.pods().get("web").await)
    );
    assert!(is_held(&sandbox.pods().get("web").await));

    drop(restart);
    gate.until_settled().await;
    released(&sandbox, "web").await;
    let stays = explained(&sandbox, "stays", &["absent does not exist"]).await;
    assert_eq!(sandbox.events(&stays).await.len(), 1);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_secret_that_cannot_be_read_is_neither_missing_nor_present() {
    let sandbox = gated_sandbox().await;
    supply(&sandbox, "login").await;
    let roles = sandbox.cluster.all(CLUSTER_ROLE);
    let rules = json!({"rules": roles.get(ROLE).await["rules"]}).to_string();
    let restore = Undo::new(&["patch", "clusterrole", ROLE, "--type=merge", "-p", &rules]);
    roles
        .patch(
            ROLE,
            serde_json::from_str(&rules.replace(",\"secrets\"", "")).unwrap(),
        )
        .await;
    // A watch that is open keeps its permission.
    let gate = Workload::new(&sandbox.cluster, GATE);
    for pod in gate.pods().await {
        sandbox.cluster.within(SYSTEM, POD).delete(name(&pod)).await;
    }
    gate.until_settled().await;
    until("the new gate to be called", async || {
        is_held(&rehearse(&sandbox, needing("probe", "login")).await)
    })
    .await;

    sandbox.create(needing("web", "login")).await;
    let pod = explained(
        &sandbox,
        "web",
        &["login could not be checked", "forbidden"],
    )
    .await;
    assert_eq!(condition(&pod)["reason"], "NeedsUnknown");
    drop(restore);
    released(&sandbox, "web").await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_change_while_the_gate_is_down_rolls_its_workload_and_no_other() {
    let sandbox = Sandbox::new().await;
    let (changed, same) = tokio::join!(recorded(&sandbox, "changed"), recorded(&sandbox, "same"));
    let gate = Workload::new(&sandbox.cluster, GATE);
    let restart = Undo::new(&["scale", "-n", SYSTEM, "deployment", GATE, "--replicas=2"]);
    gate.scale(0).await;
    set(&sandbox, "changed", "key", "2").await;
    drop(restart);
    gate.until_settled().await;
    sandbox
        .event(&changed, "Rolled", &["key key of Secret changed"])
        .await;
    let now = sandbox.objects(DEPLOYMENT).get("same").await;
    assert!(rolled_at(&now).is_null());
    assert_eq!(
        now["metadata"]["annotations"][RECORD],
        same["metadata"]["annotations"][RECORD]
    );
}
