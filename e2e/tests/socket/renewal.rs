use std::{fs, os::unix::fs::PermissionsExt};

use keyrail_e2e::{kinds::CLASS, name, until};
use keyrail_pki::{Certificate, PrivateKey};
use serde_json::json;

use crate::{LIFETIME, NO_JITTER, Scene};

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_reader_that_resolves_the_link_never_sees_a_mismatch() {
    let scene = Scene::new().await;
    let class = scene.sandbox.quick_class(json!({})).await;
    let volume = scene
        .inline(&[("class", &class), (LIFETIME, "3s")])
        .await
        .1
        .publish()
        .await;
    let reading = tokio::task::spawn_blocking(move || {
        let (mut leaves, started) = (Vec::new(), std::time::Instant::now());
        while leaves.len() < 4 {
            assert!(started.elapsed().as_secs() < 120, "the renewals stopped");
            let set = volume.0.join("..data").canonicalize().unwrap();
            let key = PrivateKey::from_pem(&fs::read(set.join("tls.key")).unwrap()).unwrap();
            let leaf = Certificate::from_pem(&fs::read(set.join("tls.crt")).unwrap()).unwrap();
            assert_eq!(*leaf.public_key(), key.public_key());
            leaves.push(leaf);
            leaves.dedup();
        }
    });
    reading.await.unwrap();
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_volume_follows_its_listeners_and_its_pods_address_also_after_a_restart() {
    let mut scene = Scene::new().await;
    let pod = keyrail_e2e::PodSpec::new("web")
        .with_listener()
        .inline("tls", &[("scope", "pod,listener-volume=listener")]);
    let (pod, mount) = scene.place(pod).await;
    scene.sandbox.give_addresses(&pod, &["a.example"]).await;
    let volume = mount.publish().await;
    let until_it_names =
        async |names: &[&str]| until("new names", async || volume.names() == names).await;
    fs::set_permissions(volume.0.join("tls.key"), PermissionsExt::from_mode(0o600)).unwrap();
    fs::write(volume.0.join("own"), "the Pod's").unwrap();
    fs::write(volume.0.join("ca.crt"), "changed").unwrap();

    scene.sandbox.give_addresses(&pod, &["b.example"]).await;
    until_it_names(&["DNS:b.example"]).await;
    scene
        .sandbox
        .event(&pod, "FileOverwritten", &["ca.crt"])
        .await;
    scene
        .sandbox
        .pods()
        .patch_status(
            "web",
            json!({"podIP": "192.0.2.9", "podIPs": [{"ip": "192.0.2.9"}]}),
        )
        .await;
    until_it_names(&["IP Address:192.0.2.9", "DNS:b.example"]).await;
    scene.node.driver_mut().kill();
    scene.sandbox.give_addresses(&pod, &["c.example"]).await;
    scene.node.start_driver().await;
    until_it_names(&["IP Address:192.0.2.9", "DNS:c.example"]).await;
    volume.check().unwrap();
    assert_eq!(
        (volume.mode("tls.key"), volume.read("own")),
        (0o600, "the Pod's".to_owned())
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_failed_renewal_keeps_the_files_says_so_and_recovers() {
    let scene = Scene::new().await;
    let (class, classes) = (
        scene.sandbox.quick_class(json!({})).await,
        scene.sandbox.cluster.all(CLASS),
    );
    let (pod, mount) = scene
        .inline(&[("class", &class), (LIFETIME, "6s"), NO_JITTER])
        .await;
    let volume = mount.publish().await;
    let other = scene.inline(&[(LIFETIME, "4s")]).await.1.publish().await;
    classes
        .patch(&class, json!({"spec": {"policy": {"namespaces": []}}}))
        .await;
    scene
        .sandbox
        .event(
            &pod,
            "RenewalFailed",
            &["the old files stay", "may not use"],
        )
        .await;
    scene
        .node
        .driver()
        .until_it_says("/metrics", "keyrail_renewals_total{outcome=\"failed\"}")
        .await;
    let kept = volume.leaf();
    other.until_renewed().await;
    assert_eq!(volume.leaf(), kept);
    classes
        .patch(&class, json!({"spec": {"policy": null}}))
        .await;
    until("a renewal", async || volume.leaf() != kept).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_volume_that_went_while_the_driver_was_away_is_forgotten() {
    let mut scene = Scene::new().await;
    scene.node.start_driver_with(&["--unprivileged"]).await;
    let (pod, mount) = scene.inline(&[]).await;
    let volume = mount.publish().await;
    scene.node.driver_mut().kill();
    fs::remove_dir_all(&volume.0).unwrap();
    scene.sandbox.pods().delete_now(name(&pod)).await;
    scene.node.start_driver().await;
    assert!(scene.node.records().is_empty());
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_pod_that_drains_for_long_stays_valid() {
    let scene = Scene::new().await;
    let (pod, mount) = scene
        .inline(&[(LIFETIME, "4s"), ("scope", "service=web")])
        .await;
    let volume = mount.publish().await;
    scene.sandbox.pods().delete(name(&pod)).await;
    for _ in 0..2 {
        volume.until_renewed().await;
    }
    assert!(
        volume
            .openssl("x509 -in tls.crt -noout -text")
            .unwrap()
            .contains("rsaEncryption"),
        "it got a throwaway"
    );
}
