//! Classes, and the CAs in their Secrets.

use keyrail_e2e::{
    kinds::{CLASS, SECRET},
    openssl::Ca,
    unique,
};
use serde_json::json;

use crate::Scene;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_mount_waits_for_its_class_and_then_for_its_ca_and_says_so() {
    let scene = Scene::new().await;
    let class = unique("late");
    let (pod, mount) = scene.inline(&[("class", &class)]).await;
    let call = mount.begin();
    scene
        .sandbox
        .event(
            &pod,
            "WaitingForClass",
            &["secrets.stackable.tech/class", &class, "create it"],
        )
        .await;
    scene
        .sandbox
        .create_cluster_wide(
            CLASS,
            &class,
            json!({"spec": scene.sandbox.auto_tls(false)}),
        )
        .await;
    scene
        .sandbox
        .event(
            &pod,
            "WaitingForCa",
            &[&format!("{}/ca", scene.sandbox.namespace), "autoGenerate"],
        )
        .await;

    let ca = Ca::new("ours", 30);
    let pair = json!({"corporate.ca.crt": ca.certificate, "corporate.ca.key": ca.key, "notes": "not a CA"});
    scene
        .sandbox
        .objects(SECRET)
        .create("ca", json!({"stringData": pair}))
        .await;
    call.await.unwrap().unwrap();
    mount.volume.check().unwrap();
    assert_eq!(mount.volume.read("ca.crt"), ca.certificate);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_generated_ca_is_stored_as_secret_operator_stores_it() {
    let scene = Scene::new().await;
    let mut spec = scene.sandbox.auto_tls(true);
    spec["backend"]["autoTls"]["ca"]["keyGeneration"] = json!({"rsa": {"length": 3072}});
    spec["renewal"] = "in-place".into();
    let volume = scene
        .claim(&[("class", &scene.sandbox.class(spec).await)])
        .await
        .1
        .publish()
        .await;
    volume.check().unwrap();
    assert!(volume.0.join("..data").exists());
    for file in ["ca.crt", "tls.crt"] {
        assert!(
            volume
                .openssl(&format!("x509 -in {file} -noout -text"))
                .unwrap()
                .contains("(3072 bit)")
        );
    }
    let stored = scene.sandbox.objects(SECRET).get("ca").await;
    assert_eq!(
        Vec::from_iter(stored["data"].as_object().unwrap().keys()),
        ["0.ca.crt", "0.ca.key"]
    );
    let certificate = scene
        .sandbox
        .cluster
        .secret_value(&scene.sandbox.namespace, "ca", "0.ca.crt")
        .await;
    assert_eq!(volume.read("ca.crt").as_bytes(), certificate);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_ca_in_the_legacy_layout_signs_and_is_moved_to_the_current_one() {
    let scene = Scene::new().await;
    let (ca, secrets) = (Ca::new("legacy", 365), scene.sandbox.objects(SECRET));
    secrets
        .create(
            "ca",
            json!({"stringData": {"ca.crt": ca.certificate, "ca.key": ca.key}}),
        )
        .await;
    let class = scene.sandbox.class(scene.sandbox.auto_tls(true)).await;
    assert_eq!(
        scene
            .inline(&[("class", &class)])
            .await
            .1
            .publish()
            .await
            .read("ca.crt"),
        ca.certificate
    );
    let moved = secrets
        .until("ca", "to be rewritten", |secret| {
            secret["data"]["ca.crt"].is_null()
        })
        .await;
    assert_eq!(
        Vec::from_iter(moved["data"].as_object().unwrap().keys()),
        ["0.ca.crt", "0.ca.key"]
    );
    assert!(
        scene
            .sandbox
            .cluster
            .secret_value(&scene.sandbox.namespace, "ca", "0.ca.key")
            .await
            == ca.key.as_bytes()
    );
}
