//! A live Pod waits for its listeners, and a deleting one waits for nothing.

use keyrail_e2e::{
    kinds::{CLASS, POD_LISTENERS, SECRET},
    promptly, soon,
};
use tonic::Code;

use crate::Scene;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_open_call_gets_the_addresses_when_they_arrive() {
    let scene = Scene::new().await;
    let (pod, mount) = scene.listening("web", "tls").await;
    let call = mount.begin();
    scene
        .sandbox
        .event(
            &pod,
            "WaitingForListener",
            &["volume tls", "listener volume listener", "PodListeners"],
        )
        .await;
    assert!(!call.is_finished() && !mount.volume.0.exists());

    scene
        .sandbox
        .give_addresses(&pod, &["web.example.", "198.51.100.4"])
        .await;
    call.await.unwrap().unwrap();
    let service = scene.sandbox.service_name("web");
    assert_eq!(
        mount.volume.names(),
        [&service, "DNS:web.example", "IP Address:198.51.100.4"]
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn deletion_completes_the_open_call_and_any_later_one_without_listener_names() {
    let scene = Scene::new().await;
    let (pod, mount) = scene.listening("web", "tls").await;
    let call = mount.begin();
    scene.node.until_calls_wait(1).await;
    scene.sandbox.pods().delete("web").await;
    promptly("the call", call).await.unwrap().unwrap();
    mount.volume.assert_throwaway();

    mount.unpublish().await;
    scene.sandbox.give_addresses(&pod, &["late.example"]).await;
    mount.publish().await.assert_throwaway();
    assert!(
        mount
            .volume
            .names()
            .iter()
            .all(|name| *name == scene.sandbox.service_name("web"))
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn deletion_ends_a_second_call_after_a_failed_one() {
    let scene = Scene::new().await;
    let (_, mount) = scene.listening("web", "tls").await;
    let mut hasty = mount.clone();
    hasty.timeout = std::time::Duration::from_secs(1);
    hasty.try_publish().await.unwrap_err();
    scene.node.until_calls_wait(0).await;
    let call = mount.begin();
    scene.node.until_calls_wait(1).await;
    scene.sandbox.pods().delete("web").await;
    promptly("the call", call).await.unwrap().unwrap();
    mount.volume.assert_throwaway();
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_deleting_pod_needs_neither_its_class_nor_its_ca() {
    let scene = Scene::new().await;
    let without_ca = scene.sandbox.class(scene.sandbox.auto_tls(false)).await;
    let gone = scene.sandbox.class(scene.sandbox.auto_tls(false)).await;
    scene.sandbox.cluster.all(CLASS).delete(&gone).await;
    assert!(!scene.sandbox.objects(SECRET).exists("ca").await);
    for class in [without_ca, gone] {
        let (_, mount) = scene.listening(&class, &class).await;
        let call = mount.begin();
        scene.node.until_calls_wait(1).await;
        scene.sandbox.pods().delete(&class).await;
        promptly("the call", call).await.unwrap().unwrap();
        mount.volume.assert_throwaway();
        assert!(
            mount
                .volume
                .openssl("x509 -in tls.crt -noout -issuer")
                .unwrap()
                .contains("Keyrail throwaway")
        );
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_call_for_a_pod_that_has_vanished_ends() {
    let scene = Scene::new().await;
    let (_, mount) = scene.listening("web", "tls").await;
    let call = mount.begin();
    scene.node.until_calls_wait(1).await;
    // By the time that the driver hears of it, the Pod and its directory have gone.
    scene.node.api.cut();
    scene.sandbox.pods().delete_now("web").await;
    std::fs::remove_dir(mount.volume.0.parent().unwrap()).unwrap();
    scene.node.api.mend();
    // Its watch first has to connect again.
    assert_eq!(
        soon("the call", call).await.unwrap().unwrap_err().code(),
        Code::NotFound
    );
    assert_eq!(
        promptly("a later call", mount.try_publish())
            .await
            .unwrap_err()
            .code(),
        Code::NotFound
    );
    assert!(!mount.volume.0.exists());
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_deleting_pod_keeps_the_files_that_it_has() {
    let mut scene = Scene::new().await;
    let (pod, mount) = scene.listening("web", "tls").await;
    scene.sandbox.give_addresses(&pod, &["web.example"]).await;
    let certificate = mount.publish().await.read("tls.crt");
    scene.sandbox.objects(POD_LISTENERS).delete_all().await;
    scene.sandbox.pods().delete("web").await;
    assert_eq!(mount.publish().await.read("tls.crt"), certificate);
    std::fs::remove_file(mount.volume.0.join("ca.crt")).unwrap();
    assert_eq!(mount.publish().await.read("tls.crt"), certificate);
    // The same for a volume that another driver made.
    std::fs::remove_file(scene.node.records().remove(0)).unwrap();
    scene.node.start_driver().await;
    assert_eq!(mount.publish().await.read("tls.crt"), certificate);
}
