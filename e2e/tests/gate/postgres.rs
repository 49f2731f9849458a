//! The postgres-operator component. The tests send what the operator does in the `interop` tests.

use std::process::Command;

use keyrail_e2e::{
    Sandbox, eventually,
    gate::{GATE, idle, needing, supply},
    kinds::{CONFIG_MAP, EVENT, Kind, OPERATOR_CONFIGURATION as CONFIGURATION, STATEFUL_SET},
    output, text, uid, unique, until,
};
use kube::api::ListParams;
use serde_json::{Value, json};

use crate::{Undo, assert_says, create, workload};

const CLUSTER: Kind = keyrail_e2e::kinds::POSTGRESQL;

/// Gives the operator a configuration, and waits until the gate warns of `secret`.
async fn configure(sandbox: &Sandbox, form: Kind, content: Value, secret: &str) -> (Value, Undo) {
    sandbox.cluster.define(CLUSTER).await;
    sandbox.cluster.define(CONFIGURATION).await;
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

fn is_held(cluster: &Value) -> bool {
    text(&cluster["spec"]["clone"]["cluster"]).starts_with("held by keyrail.dev")
}

async fn until_prompted(sandbox: &Sandbox, cluster: &str) -> Value {
    let is_prompted =
        |it: &Value| !text(&it["metadata"]["annotations"]["keyrail.dev/prompted-at"]).is_empty();
    let cluster = sandbox
        .objects(CLUSTER)
        .until(cluster, "to be prompted", is_prompted)
        .await;
    assert!(!is_marked(&cluster) && !is_held(&cluster), "{cluster}");
    cluster
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_cluster_without_its_environment_secret_is_told_at_once_and_built_only_after_it_comes() {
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
            format!("Warning: the cluster is held: {missing}")
        );
        let cluster = clusters.get("db").await;
        assert!(
            is_marked(&cluster) && is_held(&cluster) && cluster["metadata"]["generation"] == 1,
            "{cluster}"
        );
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
        assert!(until_prompted(&sandbox, "db").await["spec"]["clone"].is_null());
        sets.create("db", stateful_set("db")).await;
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_hold_outlasts_edits_and_gives_back_the_source_of_a_clone() {
    let sandbox = Sandbox::new().await;
    let data = json!({"data": {"pod_environment_secret": "pod-config", "watched_namespace": sandbox.namespace}});
    let _configured = configure(&sandbox, CONFIG_MAP, data, "pod-config").await;
    let clone = |timestamp: &str| json!({"cluster": "old", "timestamp": timestamp, "uid": "u"});
    let (clusters, elsewhere) = (sandbox.objects(CLUSTER), Sandbox::new().await);
    assert!(is_held(
        &clusters
            .create("db", json!({"spec": {"clone": clone("then")}}))
            .await
    ));
    let edited = clusters
        .patch("db", json!({"spec": {"clone": clone("now")}}))
        .await;
    assert!(
        is_held(&edited) && edited["spec"]["clone"]["timestamp"].is_null(),
        "{edited}"
    );

    assert!(!is_marked(
        &elsewhere.objects(CLUSTER).create("db", json!({})).await
    ));
    elsewhere
        .objects(STATEFUL_SET)
        .create("db", stateful_set("db"))
        .await;

    let said = output(Command::new(GATE).args(["release", "-n", &sandbox.namespace])).unwrap();
    assert!(
        said.contains(&format!("released postgresql {}/db", sandbox.namespace)),
        "{said}"
    );
    assert_eq!(
        until_prompted(&sandbox, "db").await["spec"]["clone"],
        clone("now")
    );

    sandbox
        .objects(STATEFUL_SET)
        .create("db", stateful_set("db"))
        .await;

    // Gated again, it is like one that came while the gate was down: it is held only for its
    // prompt.
    clusters
        .patch("db", json!({"metadata": {"annotations": null}}))
        .await;
    let failed = clusters
        .patch_status("db", json!({"PostgresClusterStatus": "CreateFailed"}))
        .await;
    assert!(!is_held(
        &clusters.until("db", "to be labelled", is_marked).await
    ));
    supply(&sandbox, "pod-config").await;
    let prompted = until_prompted(&sandbox, "db").await;
    let generation = |cluster: &Value| cluster["metadata"]["generation"].as_u64().unwrap();
    assert_eq!(
        (generation(&prompted), &prompted["spec"]["clone"]),
        (generation(&failed) + 2, &clone("now"))
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_running_cluster_is_not_written_to_or_refused_for_what_its_pods_or_backups_lack_already()
{
    let sandbox = Sandbox::new().await;
    let data = json!({"additional_secret_mount": "cloud", "logical_backup_cronjob_environment_secret": "backup"});
    let _configured = configure(&sandbox, CONFIG_MAP, json!({"data": data}), "cloud").await;
    supply(&sandbox, "cloud").await;
    let clusters = sandbox.objects(CLUSTER);
    assert!(!is_marked(
        &clusters
            .create("db", json!({"spec": {"enableLogicalBackup": true}}))
            .await
    ));
    let running = clusters
        .patch_status("db", json!({"PostgresClusterStatus": "Running"}))
        .await;
    sandbox.create(needing("db-0", "cloud")).await;
    sandbox
        .objects(keyrail_e2e::kinds::SECRET)
        .delete("cloud")
        .await;
    sandbox
        .event(
            &running,
            "NeedsMissing",
            &["The backup job", "backup does not exist"],
        )
        .await;
    sandbox
        .event(
            &running,
            "NeedsMissing",
            &["The StatefulSet", "cloud does not exist"],
        )
        .await;
    sandbox
        .objects(STATEFUL_SET)
        .create("db", stateful_set("db"))
        .await;
    assert_eq!(clusters.get("db").await, running);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_running_cluster_hears_of_a_refusal_before_its_operator_does() {
    let sandbox = Sandbox::new().await;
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
