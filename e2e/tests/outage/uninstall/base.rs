//! What the README and the security page say of a lost node, checked on the base.

use futures::future::join_all;
use keyrail_e2e::{
    Cluster, PodSpec, SYSTEM, Sandbox, Undo, Workload, gate,
    kinds::{MUTATING_WEBHOOKS, NODE, POD},
    kubectl, name,
};
use serde_json::{Value, json};

pub async fn keeps_its_claims(sandbox: &Sandbox) {
    let cluster = &sandbox.cluster;
    a_node_has_no_right_to_secrets();
    the_gate_only_releases_pods(cluster).await;
    the_gates_webhooks_stay_its_own(cluster).await;
    the_issuer_gets_tokens_only_for_vault();
    servers_prefer_trusted_nodes(cluster).await;
}

async fn acting_as(cluster: &Cluster, account: &str) -> Cluster {
    let token = cluster.token(account, json!({})).await;
    Cluster::with(cluster.kubeconfig(&cluster.address(), Some(&token))).await
}

fn assert_confined<T: std::fmt::Debug>(outcome: Result<T, impl ToString>, policy: &str) {
    let refusal = outcome.map_err(|it| it.to_string()).unwrap_err();
    assert!(
        refusal.contains(policy) && !refusal.contains("resulted in error"),
        "{refusal}"
    );
}

fn a_node_has_no_right_to_secrets() {
    for right in [
        "get secrets",
        "list secrets",
        "get configmaps",
        "create pods",
        "create serviceaccounts --subresource=token",
    ] {
        for place in ["-A", "-n keyrail-system"] {
            let answer = kubectl(&format!(
                "auth can-i {right} {place} --as system:serviceaccount:{SYSTEM}:csi-node"
            ));
            assert!(
                answer.unwrap_err().to_string().contains("failed: no"),
                "{right}"
            );
        }
    }
}

async fn the_gate_only_releases_pods(cluster: &Cluster) {
    let (sandbox, gate) = (
        gate::gated_sandbox().await,
        acting_as(cluster, "cluster-gate").await,
    );
    let gates = json!([{"name": "example.com/other"}]);
    let held = sandbox
        .create(gate::needing("held", "s").with("schedulingGates", gates))
        .await;
    let free = sandbox.create(PodSpec::new("free")).await;
    assert!(gate::is_held(&held));
    let pods = gate.within(&sandbox.namespace, POD);
    for (pod, step) in [
        (
            &free,
            json!({"op": "add", "path": "/metadata/labels", "value": {"keyrail.dev/held": "true"}}),
        ),
        (
            &free,
            json!({"op": "replace", "path": "/spec/containers/0/image", "value": "other"}),
        ),
        (
            &held,
            json!({"op": "replace", "path": "/spec/containers/0/image", "value": "other"}),
        ),
        (
            &held,
            json!({"op": "add", "path": "/spec/activeDeadlineSeconds", "value": 1}),
        ),
        (
            &held,
            json!({"op": "remove", "path": "/spec/schedulingGates"}),
        ),
        (
            &held,
            json!({"op": "add", "path": "/metadata/labels/app", "value": "db"}),
        ),
        (
            &held,
            json!({"op": "add", "path": "/metadata/annotations", "value": {"keyrail.dev/dns-names": "a"}}),
        ),
        (
            &held,
            json!({"op": "add", "path": "/metadata/finalizers", "value": ["example.com/a"]}),
        ),
    ] {
        assert_confined(
            pods.try_json_patch(name(pod), json!([step])).await,
            "keyrail-cluster-gate-pods",
        );
    }
    for status in [
        json!({"podIP": "10.0.0.1"}),
        json!({"conditions": [{"type": "Ready", "status": "True"}]}),
    ] {
        let patched = pods.try_patch_status("held", status).await;
        assert_confined(patched, "keyrail-cluster-gate-pods");
    }
    gate::supply(&sandbox, "s").await;
    let others =
        |it: &Value| it["spec"]["schedulingGates"] == json!([{"name": "example.com/other"}]);
    sandbox.pods().until("held", "to be released", others).await;
}

async fn the_gates_webhooks_stay_its_own(cluster: &Cluster) {
    let configurations = acting_as(cluster, "cluster-gate")
        .await
        .all(MUTATING_WEBHOOKS);
    for (field, value) in [
        ("clientConfig", json!({"url": "https://webhook.invalid"})),
        ("clientConfig/service/namespace", json!("default")),
        ("namespaceSelector", json!({})),
        ("rules/0/operations", json!(["CREATE", "UPDATE"])),
        ("rules/0/resources", json!(["pods/exec"])),
        ("rules/0/scope", json!("*")),
    ] {
        let step =
            json!([{"op": "replace", "path": format!("/webhooks/0/{field}"), "value": value}]);
        assert_confined(
            configurations.try_json_patch("keyrail-gate", step).await,
            "keyrail-cluster-gate-webhooks",
        );
    }
}

fn the_issuer_gets_tokens_only_for_vault() {
    let create = |flags: &str| {
        kubectl(&format!(
            "-n {SYSTEM} --as system:serviceaccount:{SYSTEM}:issuer create token issuer {flags}"
        ))
    };
    let for_vault = "--audience vault.keyrail.dev/vault.invalid";
    create(&format!("{for_vault} --duration 10m")).unwrap();
    for flags in [
        "--duration 10m",
        &format!("{for_vault} --duration 24h"),
        &format!("{for_vault} --audience https://kubernetes.default.svc --duration 10m"),
    ] {
        assert_confined(create(flags), "keyrail-issuer-tokens");
    }
}

async fn servers_prefer_trusted_nodes(cluster: &Cluster) {
    let label = "node-restriction.kubernetes.io/keyrail";
    let _unlabel = Undo::new(&["label", "node", "node2", &format!("{label}-")]);
    let labelled = json!({"metadata": {"labels": {label: "trusted"}}});
    cluster.all(NODE).patch("node2", labelled).await;
    let roll = async |name| {
        let server = Workload::new(cluster, name);
        server.roll().await;
        server.pods().await
    };
    let pods = join_all(["issuer", "cluster-gate"].map(roll))
        .await
        .concat();
    let nodes = Vec::from_iter(pods.iter().map(|it| &it["spec"]["nodeName"]));
    assert_eq!(nodes, ["node2"; 4]);
}
