//! What a user with rights in one namespace can do and see.

use std::fs::{self, File};

use keyrail_e2e::{
    PodSpec, SYSTEM, Sandbox, eventually,
    kinds::{CLASS, CONFIG_MAP, EVENT},
    kubectl,
    plugin::{self, until_first_line_has},
    text, uid, until,
};
use serde_json::json;
use tokio::process::Command;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_namespaces_users_see_their_own_classes_and_make_trust_stores() {
    let (sandbox, other) = tokio::join!(Sandbox::new(), Sandbox::new());
    let only_for = |namespaces: &[&String]| {
        let mut spec = other.auto_tls(true);
        spec["policy"] = json!({"namespaces": namespaces});
        other.class(spec)
    };
    let shared = only_for(&[&sandbox.namespace, &other.namespace]).await;
    let private = only_for(&[&other.namespace]).await;
    let (admin, viewer) = tokio::join!(
        plugin::as_user_with(&sandbox, "admin"),
        plugin::as_user_with(&sandbox, "view")
    );
    let is_listed = async |class: &str| {
        let (_, listing) = plugin::json(&format!("classes {viewer}")).await;
        let mut classes = listing["classes"].as_array().unwrap().iter();
        classes.any(|it| it["name"] == class && it["ready"] == true)
    };
    until("the class to be listed", async || is_listed(&shared).await).await;
    assert!(is_listed("tls").await);

    let readable = [
        plugin::run(&format!("classes -o yaml {admin}")).await.1,
        plugin::run(&format!("explain classes -o yaml {admin}"))
            .await
            .1,
        kubectl(&format!("get classcatalogs -o yaml {admin}")).unwrap(),
        kubectl(&format!(
            "get classcatalog open -o yaml {admin} -n {SYSTEM}"
        ))
        .unwrap(),
    ]
    .concat();
    assert!(
        readable.contains(&shared)
            && !readable.contains(&private)
            && !readable.contains(&other.namespace),
        "{readable}"
    );
    for request in [
        format!("secretclass {shared}"),
        format!("classcatalog granted -n {}", other.namespace),
        format!("pods -n {SYSTEM}"),
        "csinodes".to_owned(),
    ] {
        let refusal = kubectl(&format!("get {admin} {request}")).unwrap_err();
        assert!(refusal.to_string().contains("Forbidden"), "{refusal}");
    }
    let (status, error) = plugin::run(&format!("explain -A {admin}")).await;
    assert!(status == 2 && error.contains("leave out -A"), "{error}");

    let directory = tempfile::tempdir().unwrap();
    let create = |class: &str, user: &str| {
        let store = json!({
            "apiVersion": "secrets.stackable.tech/v1alpha1",
            "kind": "TrustStore",
            "metadata": {"name": class},
            "spec": {"secretClassName": class},
        });
        let file = directory.path().join("store.json");
        fs::write(&file, store.to_string()).unwrap();
        kubectl(&format!("create -f {} {user}", file.display()))
    };
    assert!(
        create(&shared, &viewer)
            .unwrap_err()
            .to_string()
            .contains("Forbidden")
    );
    create(&shared, &admin).unwrap();
    create(&private, &admin).unwrap();
    let maps = sandbox.objects(CONFIG_MAP);
    maps.until(&shared, "to have the CA", |map| {
        text(&map["data"]["ca.crt"]).contains("CERTIFICATE")
    })
    .await;
    until_first_line_has(&viewer, &format!("may not use SecretClass {private}")).await;

    let withdrawn = json!({"spec": {"policy": {"namespaces": [other.namespace]}}});
    sandbox.cluster.all(CLASS).patch(&shared, withdrawn).await;
    until("the class to go from the list", async || {
        !is_listed(&shared).await
    })
    .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_viewer_who_watches_sees_renewals_fail_and_recover() {
    let sandbox = Sandbox::new().await;
    let class = sandbox.quick_class(json!({})).await;
    let pod = PodSpec::new("web").inline("tls", &[("class", &class)]);
    let (pod, viewer) = tokio::join!(sandbox.create(pod), plugin::as_user_with(&sandbox, "view"));
    sandbox.until_ready(&pod).await;

    let directory = tempfile::tempdir().unwrap();
    let log = directory.path().join("watch.log");
    let mut command = Command::new("kubectl-keyrail");
    command
        .args(["explain", "web", "--watch"])
        .args(viewer.split(' '));
    command.stdout(File::create(&log).unwrap());
    let _watch = command.kill_on_drop(true).spawn().unwrap();
    let until_last_cause_has = async |words: &str| {
        eventually(&format!("the watch to say {words:?}"), async || {
            let log = fs::read_to_string(&log)?;
            let mut answers = log
                .lines()
                .filter(|it| !it.is_empty() && !it.starts_with(' ') && !it.starts_with("warning"));
            anyhow::ensure!(
                answers.next_back().is_some_and(|it| it.contains(words)),
                "it says {log}"
            );
            Ok(())
        })
        .await;
    };
    until_last_cause_has("is in order").await;
    let classes = sandbox.cluster.all(CLASS);
    classes
        .patch(
            &class,
            json!({"spec": {"policy": {"namespaces": ["other"]}}}),
        )
        .await;
    until_last_cause_has("the old files stay").await;
    classes
        .patch(&class, json!({"spec": {"policy": null}}))
        .await;
    until_last_cause_has("is in order").await;

    // Whoever may edit the namespace can write this, and an administrator may read it with -A.
    let forged = json!({
        "involvedObject": {"kind": "Pod", "namespace": sandbox.namespace, "name": "web", "uid": uid(&pod)},
        "source": {"component": "keyrail-csi-node"},
        "type": "Warning",
        "reason": "UnknownOption",
        "message": format!("volume tls: \u{1b}]0;title\u{7}\n  $ forged {}", "x".repeat(100_000)),
    });
    sandbox.objects(EVENT).create("forged", forged).await;
    let (_, output) = plugin::run(&format!("explain web -n {}", sandbox.namespace)).await;
    assert!(
        output.starts_with("warning:  ]0;title    $ forged x") && output.len() < 1000,
        "{output:?}"
    );
}
