//! The postgres-operator component. The tests send what the operator would.

use keyrail_e2e::{
    Sandbox, eventually,
    gate::{idle, supply},
    kinds::{CONFIG_MAP, EVENT, Kind, STATEFUL_SET},
    text, uid, unique, until,
};
use kube::api::ListParams;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::{TURN, Undo, assert_says, create, define, workload};

const CLUSTER: Kind = Kind("acid.zalan.do/v1", "postgresql", "postgresqls");
const CONFIGURATION: Kind = Kind(
    "acid.zalan.do/v1",
    "OperatorConfiguration",
    "operatorconfigurations",
);

/// The component knows of one operator.
static OPERATOR: Mutex<()> = Mutex::const_new(());

/// Gives the operator a configuration, and waits until the gate warns of `secret`.
async fn configure(sandbox: &Sandbox, form: Kind, content: Value, secret: &str) -> (Value, Undo) {
    define(sandbox, CLUSTER).await;
    define(sandbox, CONFIGURATION).await;
    let configuration = sandbox
        .cluster
        .within("default", form)
        .create("postgres-operator", content)
        .await;
    let undo = Undo::new(&["delete", "-n", "default", form.2, "postgres-operator"]);
    eventually("the gate to learn the configuration", async || {
        let probe = unique("probe");
        let said =
            create(&sandbox.namespace, CLUSTER, &probe, json!({})).map_err(anyhow::Error::msg)?;
        sandbox.objects(CLUSTER).delete(&probe).await;
        anyhow::ensure!(said.contains(secret), "it says {said:?}");
        Ok(())
    })
    .await;
    (configuration, undo)
}

/// It has no owner, and no trace of the environment Secret.
fn stateful_set(cluster: &str) -> Value {
    let mut set = workload(idle(cluster), 0);
    set["metadata"]["labels"] =
        json!({"application": "spilo", "cluster-name": cluster, "team": "acid"});
    set
}

fn is_marked(cluster: &Value) -> bool {
    cluster["metadata"]["labels"]["keyrail.dev/held"].is_string()
}

async fn until_prompted(sandbox: &Sandbox, cluster: &str) {
    let is_prompted =
        |it: &Value| !text(&it["metadata"]["annotations"]["keyrail.dev/prompted-at"]).is_empty();
    assert!(!is_marked(
        &sandbox
            .objects(CLUSTER)
            .until(cluster, "to be prompted", is_prompted)
            .await
    ));
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_cluster_without_its_environment_secret_is_told_at_once_and_built_only_after_it_comes() {
    let (_turn, _operator) = (TURN.read().await, OPERATOR.lock().await);
    for (form, content) in [
        (
            CONFIG_MAP,
            json!({"data": {"pod_environment_secret": "pod-config"}}),
        ),
        (
            CONFIGURATION,
            json!({"configuration": {"kubernetes": {"pod_environment_secret": "pod-config"}}}),
        ),
    ] {
        let sandbox = Sandbox::new().await;
        let _configured = configure(&sandbox, form, content, "pod-config").await;
        let (clusters, sets) = (sandbox.objects(CLUSTER), sandbox.objects(STATEFUL_SET));
        let missing = format!(
            "Secret {}/pod-config does not exist (needed by postgres-operator's pod_environment_secret)",
            sandbox.namespace
        );
        let credentials =
            json!({"name": "app.db.credentials.postgresql.acid.zalan.do", "key": "password"});
        let spec = json!({"spec": {"env": [{"name": "PASSWORD", "valueFrom": {"secretKeyRef": credentials}}]}});
        let said = create(&sandbox.namespace, CLUSTER, "db", spec).unwrap();
        assert_eq!(
            said.trim(),
            format!("Warning: its StatefulSet will be refused: {missing}")
        );
        let cluster = clusters.until("db", "to be labelled", is_marked).await;
        sandbox.event(&cluster, "NeedsMissing", &[&missing]).await;

        assert_says(
            &sets
                .try_create("db", stateful_set("db"))
                .await
                .unwrap_err()
                .to_string(),
            &[&missing],
        );
        assert!(!sets.exists("db").await);
        sandbox
            .event(&cluster, "StatefulSetRefused", &[&missing])
            .await;
        assert!(clusters.get("db").await["metadata"]["annotations"].is_null());

        supply(&sandbox, "pod-config").await;
        until_prompted(&sandbox, "db").await;
        sets.create("db", stateful_set("db")).await;
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_running_cluster_hears_of_a_refusal_before_its_operator_does() {
    let (_turn, _operator, sandbox) = (
        TURN.read().await,
        OPERATOR.lock().await,
        Sandbox::new().await,
    );
    let roles = format!("{}/roles", sandbox.namespace);
    let data = json!({"data": {"additional_secret_mount": "cloud", "infrastructure_roles_secret_name": roles}});
    let (configuration, _configured) = configure(&sandbox, CONFIG_MAP, data, "cloud").await;
    supply(&sandbox, "cloud").await;
    let (clusters, sets) = (sandbox.objects(CLUSTER), sandbox.objects(STATEFUL_SET));
    let cluster = clusters.create("db", json!({})).await;
    sets.create("db", stateful_set("db")).await;
    clusters
        .patch_status("db", json!({"PostgresClusterStatus": "Running"}))
        .await;

    clusters
        .patch("db", json!({"spec": {"tls": {"secretName": "db-tls"}}}))
        .await;
    sets.delete("db").await;
    sets.until_gone("db").await;
    let said = sets
        .try_create("db", stateful_set("db"))
        .await
        .unwrap_err()
        .to_string();
    assert!(said.contains("db-tls") && !said.contains("roles"), "{said}");
    let events = sandbox.events(&cluster).await;
    assert!(
        events
            .iter()
            .any(|(reason, it)| reason == "RecreationRefused" && it.contains("db-tls")),
        "{events:?}"
    );
    supply(&sandbox, "db-tls").await;
    until_prompted(&sandbox, "db").await;
    sets.create("db", stateful_set("db")).await;

    let theirs = json!({"annotations": {"acid.zalan.do/controller": "second"}});
    clusters
        .create(
            "theirs",
            json!({"metadata": theirs, "spec": {"tls": {"secretName": "absent"}}}),
        )
        .await;
    for not_ours in ["theirs", "no-cluster"] {
        sets.create(not_ours, stateful_set(not_ours)).await;
    }
    let about =
        ListParams::default().fields(&format!("involvedObject.uid={}", uid(&configuration)));
    until("an Event on the configuration", async || {
        let events = sandbox
            .cluster
            .within("default", EVENT)
            .try_list(&about)
            .await
            .unwrap();
        events
            .iter()
            .any(|event| text(&event["message"]).contains(&roles))
    })
    .await;
}
