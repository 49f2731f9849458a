//! The k8sSearch backend.

use keyrail_e2e::{
    PodSpec, Sandbox,
    kinds::{CLAIM, LISTENER_CLASS, SECRET},
    name,
    openssl::Ca,
    promptly, until,
};
use serde_json::{Value, json};
use tonic::Code;

use crate::Scene;

async fn class(scene: &Scene) -> String {
    scene
        .sandbox
        .class(json!({"backend": {"k8sSearch": {"searchNamespace": {"pod": {}}}}}))
        .await
}

async fn secret(scene: &Scene, name: &str, class: &str, labels: &[(&str, &str)], keys: Value) {
    let full = |key: &str| {
        if key.contains('/') {
            key.to_owned()
        } else {
            format!("secrets.stackable.tech/{key}")
        }
    };
    let labels = [("class", class)]
        .iter()
        .chain(labels)
        .map(|(key, value)| (full(key), *value))
        .collect();
    scene.sandbox.put_secret(name, labels, keys).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_secret_is_copied_converted_or_cut_to_its_public_part() {
    let scene = Scene::new().await;
    let (class, ca) = (class(&scene).await, Ca::new("theirs", 30));
    secret(
        &scene,
        "s",
        &class,
        &[],
        json!({"ca.crt": ca.certificate, "tls.crt": ca.certificate, "tls.key": ca.key, "pin": "1"}),
    )
    .await;
    let public = ("provision-parts", "public");
    let cases: [(&[_], &[_]); 5] = [
        (&[], &["ca.crt", "pin", "tls.crt", "tls.key"]),
        (&[public], &["ca.crt"]),
        (&[public, ("format", "tls-pem")], &["ca.crt"]),
        (&[public, ("format", "tls-pkcs12")], &["truststore.p12"]),
        (
            &[("format", "tls-pem"), ("format.tls-pem.key-name", "key")],
            &["ca.crt", "key", "tls.crt"],
        ),
    ];
    for (options, files) in cases {
        assert_eq!(
            scene
                .claim(&[&[("class", &*class)], options].concat())
                .await
                .1
                .publish()
                .await
                .listing(),
            files
        );
    }
    let stores = scene
        .claim(&[("class", &class), ("format", "tls-pkcs12")])
        .await
        .1
        .publish()
        .await;
    assert!(
        stores
            .openssl("pkcs12 -in keystore.p12 -passin pass: -nodes")
            .unwrap()
            .contains(&ca.key)
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_inline_volume_follows_its_secret_and_outlives_it() {
    let scene = Scene::new().await;
    let class = class(&scene).await;
    secret(&scene, "s", &class, &[], json!({"a": "1", "b": "1"})).await;
    let (pod, mount) = scene.inline(&[("class", &class)]).await;
    let volume = mount.publish().await;
    secret(&scene, "s", &class, &[], json!({"a": "2", "c": "2"})).await;
    until("the new keys", async || {
        volume.listing() == ["a", "c"] && volume.read("a") == "2"
    })
    .await;
    scene.sandbox.objects(SECRET).delete("s").await;
    scene
        .sandbox
        .event(&pod, "RenewalFailed", &["the old files stay", "no Secret"])
        .await;
    assert_eq!(volume.read("c"), "2");
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn among_several_services_and_secrets_the_choice_is_fixed_and_told() {
    let scene = Scene::new().await;
    let class = class(&scene).await;
    for name in ["b2", "b1"] {
        secret(
            &scene,
            name,
            &class,
            &[("service", "b")],
            json!({"from": name}),
        )
        .await;
    }
    let (pod, mount) = scene
        .inline(&[("class", &class), ("scope", "service=a,service=b")])
        .await;
    let volume = mount.publish().await;
    scene
        .sandbox
        .event(
            &pod,
            "ScopeNotMatched",
            &["not labelled for service a", "service.keyrail.dev/a=true"],
        )
        .await;
    scene
        .sandbox
        .event(&pod, "SeveralSecrets", &["2 Secrets", "/b1 is the first"])
        .await;
    assert_eq!(volume.read("from"), "b1");
    secret(
        &scene,
        "both",
        &class,
        &[("service", "b"), ("service.keyrail.dev/a", "true")],
        json!({"from": "both"}),
    )
    .await;
    until("the better match", async || volume.read("from") == "both").await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_missing_secret_is_named_and_a_deleting_pod_gets_a_final_error() {
    let scene = Scene::new().await;
    let class = class(&scene).await;
    secret(
        &scene,
        "elsewhere",
        &class,
        &[("node", "another")],
        json!({"a": "1"}),
    )
    .await;
    let (pod, mount) = scene.inline(&[("class", &class), ("scope", "node")]).await;
    let call = mount.begin();
    let labels = format!(
        "secrets.stackable.tech/class={class},secrets.stackable.tech/node={}",
        scene.node.name
    );
    scene
        .sandbox
        .event(
            &pod,
            "WaitingForSecret",
            &[&format!("namespace {}", scene.sandbox.namespace), &labels],
        )
        .await;
    scene.sandbox.pods().delete(name(&pod)).await;
    assert_eq!(
        promptly("the call", call)
            .await
            .unwrap()
            .unwrap_err()
            .code(),
        Code::FailedPrecondition
    );
    assert!(!mount.volume.0.exists());
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_node_port_listener_asks_for_its_listeners_and_its_nodes_secret() {
    let scene = Scene::new().await;
    let class = class(&scene).await;
    scene
        .sandbox
        .create_cluster_wide(
            LISTENER_CLASS,
            &class,
            json!({"spec": {"serviceType": "NodePort"}}),
        )
        .await;
    let spec =
        json!({"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1"}}});
    let metadata = json!({"annotations": {"listeners.stackable.tech/listener-class": class}});
    scene
        .sandbox
        .objects(CLAIM)
        .create("listener", json!({"metadata": metadata, "spec": spec}))
        .await;
    for (name, listener, node) in [
        ("a", "listener", "another"),
        ("b", "other", &*scene.node.name),
        ("c", "listener", &scene.node.name),
    ] {
        secret(
            &scene,
            name,
            &class,
            &[("listener.0", listener), ("node", node)],
            json!({"from": name}),
        )
        .await;
    }
    let pod = PodSpec::new("web").with_listener().inline(
        "tls",
        &[("class", &class), ("scope", "listener-volume=listener")],
    );
    let (pod, mount) = scene.place(pod).await;
    scene.sandbox.give_addresses(&pod, &["web.example"]).await;
    assert_eq!(mount.publish().await.read("from"), "c");
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn another_namespace_needs_the_policy_and_the_scope_of_the_secret() {
    let (scene, other) = tokio::join!(Scene::new(), Sandbox::new());
    let backend = json!({"k8sSearch": {"searchNamespace": {"name": scene.sandbox.namespace}}});
    let class = scene.sandbox.class(json!({"backend": backend})).await;
    secret(
        &scene,
        "db",
        &class,
        &[("service", "bank-db")],
        json!({"from": "db"}),
    )
    .await;
    let own = async || {
        scene
            .inline(&[("class", &class)])
            .await
            .1
            .publish()
            .await
            .read("from")
    };
    assert_eq!(own().await, "db");

    let (pod, unscoped) = scene.inline_in(&other, &[("class", &class)]).await;
    let call = unscoped.begin();
    other
        .allow_as_told(&pod, &["may not use", "policy.namespaces"])
        .await;
    other
        .event(
            &pod,
            "WaitingForSecret",
            &["only if the volume has that scope"],
        )
        .await;
    assert!(!unscoped.volume.0.exists());
    let scoped = [("class", &*class), ("scope", "service=bank-db")];
    assert_eq!(
        scene
            .inline_in(&other, &scoped)
            .await
            .1
            .publish()
            .await
            .read("from"),
        "db"
    );
    assert_eq!(own().await, "db");

    secret(&scene, "for-all", &class, &[], json!({"from": "for-all"})).await;
    call.await.unwrap().unwrap();
    assert_eq!(unscoped.volume.read("from"), "for-all");
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_mounted_volume_keeps_its_secret_in_a_tie() {
    let scene = Scene::new().await;
    let class = class(&scene).await;
    secret(&scene, "m", &class, &[], json!({"from": "m"})).await;
    let (pod, mount) = scene.inline(&[("class", &class)]).await;
    let volume = mount.publish().await;
    secret(&scene, "a", &class, &[], json!({"from": "a"})).await;
    secret(&scene, "m", &class, &[], json!({"from": "m, changed"})).await;
    until("the change", async || volume.read("from") != "m").await;
    assert_eq!(volume.read("from"), "m, changed");
    let words = ["2 Secrets", "/m is the one that the volume has had"];
    scene.sandbox.event(&pod, "SeveralSecrets", &words).await;

    scene.sandbox.objects(SECRET).delete("m").await;
    until("the other", async || volume.read("from") == "a").await;
}
