//! Certificates that csi-node fetches before the kubelet calls.

use keyrail_e2e::{Mount, kinds::CLASS, measure::series, name, until};
use keyrail_pki::KeyType;
use serde_json::{Value, json};

use crate::Scene;

/// A scene whose csi-node works ahead, and a class that it has met in the returned mount.
async fn eager() -> (Scene, String, Mount) {
    let mut scene = Scene::new().await;
    scene.node.start_driver_with(&["--ready-keys=1"]).await;
    let class = scene.sandbox.quick_class(json!({})).await;
    let mount = scene.inline(&[("class", &class)]).await.1;
    mount.publish().await;
    (scene, class, mount)
}

async fn served_ahead(scene: &Scene, class: &str) -> (Value, Mount) {
    let (pod, mount) = scene
        .inline(&[("class", class), ("scope", "pod,service=web")])
        .await;
    let is_served = |line: &str| line.contains(name(&pod)) && line.contains("is_served=true");
    until("the head start", async || {
        scene.node.driver().log().lines().any(is_served)
    })
    .await;
    (pod, mount)
}

async fn used(scene: &Scene) -> f64 {
    series(
        &scene.node.driver().get("/metrics").await,
        "keyrail_head_starts_total",
    )
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_new_pod_finds_its_certificate_there_and_no_later_mount_gets_it_again() {
    let (scene, class, _) = eager().await;
    // News of the new class may still be on its way, and spoil an attempt.
    let mount = keyrail_e2e::eventually("a head start to be used", async || {
        let mount = served_ahead(&scene, &class).await.1;
        mount.publish().await;
        anyhow::ensure!(used(&scene).await == 1.0, "it was not");
        Ok(mount)
    })
    .await;
    mount.volume.check().unwrap();
    assert_eq!(mount.volume.names(), [scene.sandbox.service_name("web")]);
    let first = mount.volume.leaf();
    mount.unpublish().await;
    assert_ne!(
        mount.publish().await.leaf().public_key(),
        first.public_key()
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_head_start_is_given_up_when_the_class_or_the_pod_changes() {
    let (scene, class, witness) = eager().await;
    let mount = served_ahead(&scene, &class).await.1;
    let ca = json!({"ca": {"keyGeneration": {"ecdsa": {"curve": "P-384"}}}});
    scene
        .sandbox
        .cluster
        .all(CLASS)
        .patch(&class, json!({"spec": {"backend": {"autoTls": ca}}}))
        .await;
    until("the node to hear", async || {
        witness.volume.leaf().public_key().key_type() == Some(KeyType::P384)
    })
    .await;
    assert_eq!(
        mount.publish().await.leaf().public_key().key_type(),
        Some(KeyType::P384)
    );

    let [(addressed, with_address), (deleted, deleting)] = [
        served_ahead(&scene, &class).await,
        served_ahead(&scene, &class).await,
    ];
    let address = json!({"podIP": "192.0.2.9", "podIPs": [{"ip": "192.0.2.9"}]});
    scene
        .sandbox
        .pods()
        .patch_status(name(&addressed), address)
        .await;
    scene.sandbox.pods().delete(name(&deleted)).await;
    // Its watch is in order, so by now it has seen both.
    served_ahead(&scene, &class).await;
    assert!(
        with_address
            .publish()
            .await
            .names()
            .contains(&"IP Address:192.0.2.9".to_owned())
    );
    deleting.publish().await.assert_throwaway();
    assert_eq!(used(&scene).await, 0.0);
}
