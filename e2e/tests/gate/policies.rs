//! CreationGates, in namespaces that have no label.

use keyrail_e2e::{
    SYSTEM, Sandbox,
    gate::{idle, is_held, supply},
    kinds::{CONFIG_MAP, CREATION_GATE, EVENT, Kind, SECRET},
    text, uid, unique, until,
};
use serde_json::{Value, json};

use crate::{assert_says, create, explained, policy, released};

const WIDGET: Kind = Kind("test.keyrail.dev/v1", "Widget", "widgets");

async fn until_blocked(sandbox: &Sandbox, policy: &str, count: usize) -> Value {
    let lists = |gate: &Value| gate["status"]["blockedCount"] == count;
    sandbox
        .cluster
        .all(CREATION_GATE)
        .until(policy, &format!("to list {count}"), lists)
        .await["status"]["blocked"]
        .take()
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_custom_resource_is_denied_until_what_it_names_exists() {
    let (sandbox, other) = (Sandbox::new().await, Sandbox::new().await);
    sandbox.cluster.define(WIDGET).await;
    let (namespace, widgets) = (&sandbox.namespace, sandbox.objects(WIDGET));
    let old = widgets.create("old", json!({"spec": {}})).await;
    let require = json!([
        {"kind": "Secret", "nameFrom": "spec.users[*].secret", "keys": ["user"]},
        {"kind": "ConfigMap", "name": "licence"},
        {"kind": "SecretClass", "name": "tls"},
    ]);
    let spec = json!({"kinds": [{"group": "test.keyrail.dev", "kind": "Widget"}], "require": require, "action": "Deny"});
    let gate = policy(&sandbox, spec, "InForce").await;

    let owner = json!({"apiVersion": WIDGET.0, "kind": WIDGET.1, "name": "old", "uid": uid(&old)});
    let widget = |secret: &str| json!({"metadata": {"ownerReferences": [owner]}, "spec": {"users": [{"secret": secret}]}});
    let (no_secret, no_map) = (
        format!("Secret {namespace}/login does not exist"),
        format!("ConfigMap {namespace}/licence"),
    );
    for _ in 0..3 {
        let said = widgets
            .try_create("new", widget("login"))
            .await
            .unwrap_err()
            .to_string();
        assert_says(
            &said,
            &[
                &no_secret,
                "key user",
                "spec.users[*].secret",
                &no_map,
                &gate,
            ],
        );
    }
    sandbox
        .event(&old, "NeedsMissing", &["Widget new was denied", &no_secret])
        .await;
    let blocked = until_blocked(&sandbox, &gate, 1).await;
    assert_says(text(&blocked[0]["message"]), &[&no_secret, &no_map]);
    assert_eq!(
        (text(&blocked[0]["namespace"]), text(&blocked[0]["name"])),
        (namespace.as_str(), "new")
    );
    until("one Event on each of the two", async || {
        sandbox.objects(EVENT).list().await.len() == 2
    })
    .await;

    other
        .objects(WIDGET)
        .create("uncovered", widget("login"))
        .await;
    widgets
        .patch("old", json!({"spec": {"users": [{"secret": "absent"}]}}))
        .await;
    sandbox
        .objects(CONFIG_MAP)
        .create("licence", json!({}))
        .await;
    supply(&sandbox, "login").await;
    until_blocked(&sandbox, &gate, 0).await;
    widgets.create("new", widget("login")).await;

    // Whether a Secret exists elsewhere makes no difference to the answer.
    let afar = widget(&format!("{}/login", other.namespace));
    let before = widgets.try_create("afar", afar.clone()).await.unwrap_err();
    other
        .objects(SECRET)
        .create("login", json!({"stringData": {"user": "u"}}))
        .await;
    assert_eq!(widgets.try_create("afar", afar).await.unwrap_err(), before);
    assert_says(&before.to_string(), &["can never exist", "no namespace"]);
    widgets.delete("old").await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_policy_may_only_warn() {
    let sandbox = Sandbox::new().await;
    let spec = json!({"kinds": [{"kind": "configmap "}], "require": [{"kind": "Secret", "name": "Login\r\n"}], "action": "Warn"});
    let gate = policy(&sandbox, spec, "InForce").await;
    assert_says(
        &create(&sandbox.namespace, CONFIG_MAP, "map", json!({})).unwrap(),
        &["Warning", "/login does not exist"],
    );
    sandbox
        .event(
            &sandbox.objects(CONFIG_MAP).get("map").await,
            "NeedsMissing",
            &["admitted", "login"],
        )
        .await;
    assert_eq!(until_blocked(&sandbox, &gate, 1).await[0]["name"], "map");
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_policy_holds_the_pods_that_it_selects_until_it_is_met_or_gone() {
    let sandbox = Sandbox::new().await;
    let spec = json!({
        "kinds": [{"kind": "Pod"}],
        "objectSelector": {"matchExpressions": [{"key": "team", "operator": "Exists"}]},
        "require": [{"kind": "Secret", "nameFrom": "metadata.labels.team"}],
        "action": "Hold",
    });
    let gate = policy(&sandbox, spec, "InForce").await;
    assert!(!is_held(&sandbox.create(idle("unselected")).await));
    for team in ["red", "blue"] {
        let mut pod = idle(team);
        pod.manifest["metadata"]["labels"]["team"] = team.into();
        sandbox.create(pod).await;
        explained(&sandbox, team, &[&format!("/{team} does not exist"), &gate]).await;
    }
    until_blocked(&sandbox, &gate, 2).await;
    supply(&sandbox, "red").await;
    released(&sandbox, "red").await;
    assert_eq!(until_blocked(&sandbox, &gate, 1).await[0]["name"], "blue");
    sandbox.cluster.all(CREATION_GATE).delete(&gate).await;
    released(&sandbox, "blue").await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_policy_that_cannot_work_says_why() {
    let sandbox = Sandbox::new().await;
    let spec = |kind: &str, action: &str, requirement: Value| json!({"kinds": [{"group": "apps", "kind": kind}], "require": [requirement], "action": action});
    policy(
        &sandbox,
        spec(
            "StatefulSets",
            "Deny",
            json!({"kind": "Secret", "name": "s"}),
        ),
        "UnknownKind",
    )
    .await;
    let bad = json!({"spec": spec("StatefulSet", "Hold", json!({"kind": "Secret"}))});
    let said = sandbox
        .cluster
        .all(CREATION_GATE)
        .try_create(&unique("bad"), bad)
        .await
        .unwrap_err()
        .to_string();
    assert_says(
        &said,
        &[
            "require[0]: give either name or nameFrom",
            "only Pods can be held",
        ],
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn no_policy_reaches_kube_system_or_keyrail() {
    let (sandbox, label) = (Sandbox::new().await, unique("label"));
    let spec = json!({
        "kinds": [{"kind": "ConfigMap"}],
        "objectSelector": {"matchLabels": {&label: "x"}},
        "require": [{"kind": "Secret", "name": "absent"}],
        "action": "Deny",
    });
    sandbox
        .create_cluster_wide(CREATION_GATE, &label, json!({"spec": spec}))
        .await;
    let labelled = json!({"metadata": {"labels": {&label: "x"}}});
    let here = sandbox.objects(CONFIG_MAP);
    until("a denial", async || {
        here.try_create(&unique("map"), labelled.clone())
            .await
            .is_err()
    })
    .await;
    here.create("unlabelled", json!({})).await;
    for namespace in ["kube-system", SYSTEM] {
        sandbox
            .cluster
            .within(namespace, CONFIG_MAP)
            .create(&label, labelled.clone())
            .await;
        sandbox
            .cluster
            .within(namespace, CONFIG_MAP)
            .delete(&label)
            .await;
    }
}
