//! What is lost or changed under a running Pod.

use std::fs;

use keyrail_e2e::{
    Workload,
    kinds::{CLASS, CONFIG_MAP, EVENT, NAMESPACE, SECRET, TRUST_STORE},
    name, text, uid, until,
};
use kube::api::{DeleteParams, ListParams};
use serde_json::{Value, json};

use crate::{LIFETIME, NO_JITTER, Scene};

async fn until_class_says(scene: &Scene, class: &str, reason: &str) -> Value {
    scene
        .sandbox
        .cluster
        .all(CLASS)
        .until(class, reason, |it| {
            it["status"]["conditions"][0]["reason"] == reason
        })
        .await
}

pub async fn until_class_is_told(scene: &Scene, class: &Value, reason: &str) {
    let events = scene.sandbox.cluster.within("default", EVENT);
    let it = format!("involvedObject.uid={},reason={reason}", uid(class));
    let it = ListParams::default().fields(&it);
    until(reason, async || {
        !events.try_list(&it).await.unwrap().is_empty()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_lost_ca_is_replaced_only_by_its_backup_or_on_request() {
    let scene = Scene::new().await;
    let (class, secrets) = (
        scene.sandbox.quick_class(json!({})).await,
        scene.sandbox.objects(SECRET),
    );
    let (pod, mount) = scene.inline(&[("class", &class)]).await;
    let volume = mount.publish().await;
    let (trust, backup) = (
        volume.trust(),
        json!({"data": secrets.get("ca").await["data"]}),
    );

    secrets.delete("ca").await;
    let lost = until_class_says(&scene, &class, "CaLost").await;
    until_class_is_told(&scene, &lost, "CaLost").await;
    scene
        .sandbox
        .event(
            &pod,
            "RenewalFailed",
            &["the old files stay", "kubectl create"],
        )
        .await;
    let series = "keyrail_volumes_in_trouble{state=\"failing\"}";
    let failing = async || scene.node.driver().metric(series).await;
    until("the metric to count it", async || failing().await == 1.0).await;
    if keyrail_e2e::has_kubelet() {
        let issuer = Workload::new(&scene.sandbox.cluster, "issuer");
        assert!(
            issuer
                .metric(&format!("keyrail_ca_lost{{class=\"{class}\"}}"))
                .await
                .contains(&1.0)
        );
    }
    secrets.create("ca", backup).await;
    until_class_says(&scene, &class, "Serving").await;
    until("the metric to drop it", async || failing().await == 0.0).await;
    assert_eq!(volume.trust(), trust);

    secrets.patch("ca", json!({"data": null})).await;
    until_class_says(&scene, &class, "CaLost").await;
    let request = json!({"metadata": {"annotations": {"keyrail.dev/rotate-ca": "1"}}});
    scene
        .sandbox
        .cluster
        .all(CLASS)
        .patch(&class, request)
        .await;
    until("a new CA", async || volume.trust() != trust).await;
    until_class_is_told(&scene, &lost, "CaReplaced").await;

    // That request is used up.
    scene
        .sandbox
        .cluster
        .all(CLASS)
        .until(&class, "to end", |it| {
            it["status"]["rotation"]["phase"] == "Complete"
        })
        .await;
    secrets.delete("ca").await;
    until_class_says(&scene, &class, "CaLost").await;
    assert!(!secrets.exists("ca").await);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_ca_that_no_pod_uses_is_lost_too() {
    let scene = Scene::new().await;
    let (class, secrets) = (
        scene.sandbox.quick_class(json!({})).await,
        scene.sandbox.objects(SECRET),
    );
    until_class_says(&scene, &class, "Serving").await;
    let backup = json!({"data": secrets.get("ca").await["data"]});
    secrets.delete("ca").await;
    let lost = until_class_says(&scene, &class, "CaLost").await;
    until_class_is_told(&scene, &lost, "CaLost").await;
    // This fails if the issuer has made another.
    secrets.create("ca", backup).await;
    until_class_says(&scene, &class, "Serving").await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn another_drivers_volume_is_adopted_and_renewed_without_a_publish() {
    let mut scene = Scene::new().await;
    let class = scene.sandbox.quick_class(json!({})).await;
    let options = [
        ("class", class.as_str()),
        (LIFETIME, "8s"),
        ("keyrail.dev/renewal", "restart"),
    ];
    let (model, (pod, mount)) = (
        scene.inline(&options).await.1.publish().await,
        scene.inline(&options).await,
    );
    scene.node.driver_mut().kill();
    fs::create_dir(&mount.volume.0).unwrap();
    for file in model.listing() {
        fs::copy(model.0.join(&file), mount.volume.0.join(&file)).unwrap();
    }
    scene.node.start_driver().await;
    mount.volume.until_renewed().await;
    scene.sandbox.event(&pod, "RestartOverdue", &[]).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_adopted_keystore_is_restarted_for_a_ca_that_is_replaced_outright() {
    let mut scene = Scene::new().await;
    let class = scene.sandbox.quick_class(json!({})).await;
    let options = [
        ("class", class.as_str()),
        ("format", "tls-pkcs12"),
        ("keyrail.dev/renewal", "restart"),
    ];
    let (pod, mount) = scene.inline(&options).await;
    mount.publish().await;
    let planned = crate::lifecycle::restart_time(&scene, &pod).await;
    scene.node.driver_mut().kill();
    scene
        .node
        .records()
        .iter()
        .for_each(|it| fs::remove_file(it).unwrap());
    // The kubelet's note, by which the volume's restart time is found.
    let note =
        json!({"driverName": "secrets.stackable.tech", "volumeHandle": mount.request.volume_id});
    fs::write(
        mount.volume.0.with_file_name("vol_data.json"),
        note.to_string(),
    )
    .unwrap();
    scene.node.start_driver().await;
    let knows_the_ca = |path: &std::path::PathBuf| {
        fs::read_to_string(path).is_ok_and(|it| it.contains(r#""authorities":[""#))
    };
    until("its adoption", async || {
        scene.node.records().iter().any(knows_the_ca)
    })
    .await;
    assert_eq!(crate::lifecycle::restart_time(&scene, &pod).await, planned);

    let other = keyrail_e2e::openssl::Ca::new("other", 365);
    let keys = json!({"0.ca.crt": other.certificate, "0.ca.key": other.key});
    scene.sandbox.put_secret("ca", json!({}), keys).await;
    let soon = Some(jiff::Timestamp::now() + jiff::SignedDuration::from_mins(5));
    let is_forward = |it: &_| keyrail_e2e::restart_time(it) < soon;
    scene
        .sandbox
        .pods()
        .until(name(&pod), "to go sooner", is_forward)
        .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_watch_whose_connection_goes_mute_is_replaced() {
    let scene = Scene::new().await;
    let (pod, mount) = scene.inline(&[("scope", "pod")]).await;
    let volume = mount.publish().await;
    scene.node.api.mute_open_connections();
    let address = json!({"podIP": "192.0.2.9", "podIPs": [{"ip": "192.0.2.9"}]});
    scene.sandbox.pods().patch_status(name(&pod), address).await;
    let noticed = async || {
        scene
            .node
            .driver()
            .log()
            .contains("the connection has gone silent")
    };
    tokio::time::timeout(
        std::time::Duration::from_secs(45),
        until("it to be noticed", noticed),
    )
    .await
    .unwrap();
    until("the address", async || {
        volume.names() == ["IP Address:192.0.2.9"]
    })
    .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_renewal_that_keeps_failing_uses_up_no_key_and_leaves_none_behind() {
    let scene = Scene::new().await;
    let (pod, mount) = scene.inline(&[(LIFETIME, "8s"), NO_JITTER]).await;
    let (volume, driver) = (mount.publish().await, scene.node.driver());
    let (key, entries) = (volume.0.join("tls.key"), || {
        fs::read_dir(&volume.0).unwrap().count()
    });
    fs::remove_file(&key)
        .and_then(|()| fs::create_dir(&key))
        .unwrap();
    scene
        .sandbox
        .event(&pod, "RenewalFailed", &["made tls.key a folder"])
        .await;
    let count = async |series| keyrail_e2e::measure::series(&driver.get("/metrics").await, series);
    let (keys, failures) = (
        "keyrail_ready_key_misses_total",
        "keyrail_renewals_total{outcome=\"failed\"}",
    );
    let before = (count(keys).await, entries(), count(failures).await);
    until("two more tries", async || {
        count(failures).await >= before.2 + 2.0
    })
    .await;
    assert_eq!((count(keys).await, entries()), (before.0, before.1));
    scene
        .sandbox
        .event(&pod, "CertificateExpired", &["made tls.key a folder"])
        .await;
    fs::remove_dir(key).unwrap();
    volume.until_renewed().await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn files_stay_when_their_class_comes_back_with_another_backend() {
    let scene = Scene::new().await;
    let (class, classes) = (
        scene.sandbox.quick_class(json!({})).await,
        scene.sandbox.cluster.all(CLASS),
    );
    let (pod, mount) = scene.inline(&[("class", &class)]).await;
    let volume = mount.publish().await;
    scene
        .sandbox
        .put_secret(
            "login",
            json!({"secrets.stackable.tech/class": class}),
            json!({"user": "a"}),
        )
        .await;
    classes.delete(&class).await;
    classes
        .create(
            &class,
            json!({"spec": {"backend": {"k8sSearch": {"searchNamespace": {"pod": {}}}}}}),
        )
        .await;
    scene
        .sandbox
        .event(
            &pod,
            "RenewalFailed",
            &["no longer gives tls.crt", "restart the Pod"],
        )
        .await;
    assert_eq!(volume.listing(), ["ca.crt", "tls.crt", "tls.key"]);
    volume.check().unwrap();
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_trust_stores_output_that_was_restored_without_its_owner_is_kept_up() {
    let sandbox = keyrail_e2e::Sandbox::new().await;
    let store = sandbox
        .objects(TRUST_STORE)
        .create("trust", json!({"spec": {"secretClassName": "tls"}}))
        .await;
    let maps = sandbox.objects(CONFIG_MAP);
    let written = maps
        .until("trust", "to be written", |map| {
            !text(&map["data"]["ca.crt"]).is_empty()
        })
        .await;
    maps.patch(
        "trust",
        json!({"metadata": {"ownerReferences": null}, "data": {"ca.crt": "stale"}}),
    )
    .await;
    let mended = maps
        .until("trust", "to be mended", |map| {
            map["data"] == written["data"]
        })
        .await;
    assert_eq!(mended["metadata"]["ownerReferences"][0]["uid"], uid(&store));
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_namespace_cannot_be_deleted_while_another_depends_on_its_ca() {
    let (scene, pki) = tokio::join!(Scene::new(), keyrail_e2e::Sandbox::new());
    let namespaces = pki.cluster.all(NAMESPACE);
    let rehearse = async || {
        namespaces
            .try_delete(&pki.namespace, &DeleteParams::default().dry_run())
            .await
    };
    let (pod, _) = scene
        .inline(&[("class", &pki.quick_class(json!({})).await)])
        .await;
    until("the namespace to be kept", async || {
        rehearse()
            .await
            .is_err_and(|it| it.to_string().contains("keyrail.dev/keep=false"))
    })
    .await;
    scene.sandbox.pods().delete_now(name(&pod)).await;
    until("the namespace to be free", async || {
        rehearse().await.is_ok()
    })
    .await;
}
