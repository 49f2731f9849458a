//! What a labelled namespace gets with no policy.

use keyrail_e2e::{
    PodSpec, Sandbox, Workload, eventually,
    gate::{
        GATE, condition, crowd, gated_sandbox, held_pods, holds_any, idle, is_held, needing, supply,
    },
    http_get,
    kinds::{CLASS, CONFIG_MAP, DEPLOYMENT, Kind, POD, SECRET, STATEFUL_SET},
    text, unique, until,
};
use serde_json::json;

use crate::{assert_says, create, explained, released, workload};

const JOB: Kind = Kind("batch/v1", "Job", "jobs");
const PROVIDER_CLASS: Kind = Kind(
    "secrets-store.csi.x-k8s.io/v1",
    "SecretProviderClass",
    "secretproviderclasses",
);

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_pod_is_told_all_that_it_lacks_and_runs_when_the_last_of_it_appears() {
    let sandbox = gated_sandbox().await;
    let (namespace, value) = (&sandbox.namespace, unique("hunter2"));
    sandbox
        .objects(SECRET)
        .create("login", json!({"stringData": {"user": value}}))
        .await;
    let sources = json!({"sources": [{"configMap": {"name": "settings"}}, {"secret": {"name": "extra", "optional": true}}]});
    let mut pod = PodSpec::new("web").volume("files", "projected", sources);
    let variable = |key: &str| json!({"name": key, "valueFrom": {"secretKeyRef": {"name": "login", "key": key}}});
    pod.manifest["spec"]["containers"][0]["env"] = json!([variable("user"), variable("password")]);
    assert!(is_held(&sandbox.create(pod).await));

    let no_key = format!(
        "Secret {namespace}/login lacks the key password (needed by env password of container main)"
    );
    let no_map = format!("ConfigMap {namespace}/settings does not exist (needed by volume files)");
    let pod = explained(&sandbox, "web", &[&no_key, &no_map]).await;
    assert!(pod["spec"]["nodeName"].is_null());
    sandbox
        .event(
            &pod,
            "NeedsMissing",
            &[&format!("The Pod is held: {no_key}; {no_map}")],
        )
        .await;
    let gate = Workload::new(&sandbox.cluster, GATE);
    eventually("the metric", async || {
        let mut metrics = String::new();
        for instance in gate.pods().await {
            metrics += &http_get(
                &format!("{}:8080", text(&instance["status"]["podIP"])),
                "/metrics",
            )
            .await?;
        }
        let series = format!(
            "keyrail_gate_missing{{namespace=\"{namespace}\",kind=\"Secret\",state=\"missing\""
        );
        anyhow::ensure!(
            metrics.contains(&series) && !metrics.contains("login"),
            "they are {metrics}"
        );
        Ok(())
    })
    .await;

    sandbox
        .objects(CONFIG_MAP)
        .create("settings", json!({}))
        .await;
    let rest = sandbox
        .pods()
        .until("web", "to lack one thing", |pod| {
            condition(pod)["message"] == no_key
        })
        .await;
    assert!(is_held(&rest));
    sandbox
        .objects(SECRET)
        .patch("login", json!({"stringData": {"password": value}}))
        .await;
    let pod = sandbox.until_ready(&pod).await;
    assert!(condition(&pod)["status"] == "True" && !holds_any(&sandbox).await);
    let logs = gate.logs().await;
    assert!(logs.contains(&format!("release Pod {namespace}/web")));
    // The value, and how it starts in base64.
    assert!(!logs.contains(&value) && !logs.contains("aHVudGVy"));
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn only_our_own_gate_is_touched_and_only_where_it_was_asked_for() {
    let (sandbox, plain) = (gated_sandbox().await, Sandbox::new().await);
    assert!(!is_held(&plain.create(needing("elsewhere", "login")).await));
    supply(&plain, "login").await;
    sandbox
        .create(
            needing("twice", "login")
                .with("schedulingGates", json!([{"name": "example.com/theirs"}])),
        )
        .await;
    sandbox.create(needing("doomed", "login")).await;
    explained(&sandbox, "twice", &["login does not exist"]).await;
    sandbox.pods().delete("doomed").await;
    sandbox.pods().until_gone("doomed").await;
    let placed = create(
        &sandbox.namespace,
        POD,
        "placed",
        needing("", "login").on("none").manifest,
    );
    assert_says(
        &placed.unwrap(),
        &["cannot be held", "login does not exist"],
    );

    sandbox
        .pods()
        .patch(
            "twice",
            json!({"metadata": {"labels": {"keyrail.dev/held": null}}}),
        )
        .await;
    supply(&sandbox, "login").await;
    assert_eq!(
        released(&sandbox, "twice").await["spec"]["schedulingGates"],
        json!([{"name": "example.com/theirs"}])
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn workloads_are_warned_and_their_replicas_make_one_event() {
    let sandbox = gated_sandbox().await;
    let pod = || needing("web", "login").inline("tls", &[("scope", "nodes")]);
    let job = json!({"spec": {"suspend": true, "template": pod().with("restartPolicy", "Never").manifest}});
    for (kind, object) in [
        (STATEFUL_SET, workload(pod(), 0)),
        (DEPLOYMENT, workload(pod(), 0)),
        (JOB, job),
    ] {
        let said = create(&sandbox.namespace, kind, "web", object).unwrap();
        assert_says(
            &said,
            &[
                "Warning: its Pods will wait: Secret",
                "/login does not exist",
                "volume tls",
                "\"nodes\"",
            ],
        );
    }
    let mut three = workload(needing("db", "login"), 3);
    three["spec"]["podManagementPolicy"] = "Parallel".into();
    let set = sandbox.objects(STATEFUL_SET).create("db", three).await;
    for pod in ["db-0", "db-1", "db-2"] {
        explained(&sandbox, pod, &["login does not exist"]).await;
    }
    sandbox
        .event(&set, "NeedsMissing", &["Its Pods are held", "login"])
        .await;
    assert_eq!(
        sandbox
            .events(&set)
            .await
            .iter()
            .filter(|(reason, _)| reason == "NeedsMissing")
            .count(),
        1
    );

    supply(&sandbox, "login").await;
    assert_eq!(
        create(
            &sandbox.namespace,
            DEPLOYMENT,
            "fine",
            workload(needing("fine", "login"), 0)
        ),
        Ok(String::new())
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_keyrail_volume_waits_for_its_class_and_then_for_the_ca() {
    let (sandbox, class) = (gated_sandbox().await, unique("class"));
    sandbox
        .create(idle("web").inline("tls", &[("class", &class)]))
        .await;
    explained(
        &sandbox,
        "web",
        &[&format!("SecretClass {class} cannot serve"), "volume tls"],
    )
    .await;
    let first = condition(&sandbox.pods().get("web").await)["message"].clone();
    sandbox
        .create_cluster_wide(CLASS, &class, json!({"spec": sandbox.auto_tls(false)}))
        .await;
    assert!(is_held(
        &sandbox
            .pods()
            .until(
                "web",
                "to have a new cause",
                |pod| condition(pod)["message"] != first
            )
            .await
    ));
    sandbox
        .cluster
        .all(CLASS)
        .patch(&class, json!({"spec": sandbox.auto_tls(true)}))
        .await;
    released(&sandbox, "web").await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_secret_that_the_pods_own_volume_syncs_is_not_waited_for() {
    let sandbox = gated_sandbox().await;
    let store = json!({"driver": "secrets-store.csi.k8s.io", "readOnly": true, "volumeAttributes": {"secretProviderClass": "vault"}});
    let pod = |name: &str| needing(name, "synced").volume("store", "csi", store.clone());
    sandbox.create(pod("early")).await;
    explained(
        &sandbox,
        "early",
        &["SecretProviderClass", "vault does not exist"],
    )
    .await;

    sandbox.cluster.define(PROVIDER_CLASS).await;
    let synced = json!({"secretName": "synced", "type": "Opaque", "data": [{"objectName": "a", "key": "a"}]});
    let class =
        json!({"spec": {"provider": "vault", "parameters": {"a": "b"}, "secretObjects": [synced]}});
    sandbox.objects(PROVIDER_CLASS).create("vault", class).await;
    assert!(!is_held(&sandbox.create(pod("late")).await));
    assert!(is_held(
        &sandbox.create(needing("neighbour", "synced")).await
    ));
    released(&sandbox, "early").await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn five_hundred_held_pods_do_not_keep_another_waiting() {
    let sandbox = gated_sandbox().await;
    crowd(&sandbox, 500, "absent").await;
    let free = sandbox.create(PodSpec::new("free")).await;
    assert!(!is_held(&free));
    sandbox.create(needing("other", "login")).await;
    supply(&sandbox, "login").await;
    released(&sandbox, "other").await;
    sandbox.until_ready(&free).await;
    assert_eq!(held_pods(&sandbox).await.len(), 500);
    supply(&sandbox, "absent").await;
    until("all to be released", async || !holds_any(&sandbox).await).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_sockets_class_a_password_and_a_variable_that_is_only_binary_each_hold_a_pod() {
    let sandbox = gated_sandbox().await;
    let maps = sandbox.objects(CONFIG_MAP);
    maps.create("app", json!({"binaryData": {"a": "AA=="}}))
        .await;
    let class = json!({"secrets.stackable.tech/class": "absent"});
    let socket = json!({"driver": "csi.spiffe.io", "readOnly": true, "volumeAttributes": class});
    let store = [
        ("format", "tls-pkcs12"),
        (keyrail_volume::keys::PASSWORD_SECRET, "login"),
    ];
    let mut pod = idle("web")
        .volume("socket", "csi", socket)
        .inline("store", &store);
    let variable =
        json!({"name": "A", "valueFrom": {"configMapKeyRef": {"name": "app", "key": "a"}}});
    pod.manifest["spec"]["containers"][0]["env"] = json!([variable]);
    assert!(is_held(&sandbox.create(pod).await));
    let needs = [
        "SecretClass absent",
        "login does not exist",
        "app lacks the key a",
    ];
    explained(&sandbox, "web", &needs).await;
}
