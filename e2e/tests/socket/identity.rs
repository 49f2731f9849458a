//! Subjects, short names, and names that change.

use keyrail_e2e::{
    PodSpec,
    kinds::{CLAIM, LISTENER},
    until,
};
use serde_json::json;

use crate::Scene;

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_volume_overrides_its_class_and_unqualified_names_need_consent() {
    let scene = Scene::new().await;
    let (sandbox, namespace) = (&scene.sandbox, &scene.sandbox.namespace);
    let mut spec = sandbox.auto_tls(true);
    spec["backend"]["autoTls"]["ca"]["keyGeneration"] = json!({"ecdsa": {"curve": "P-256"}});
    (spec["subject"], spec["shortNames"]) = ("service-account".into(), true.into());
    let careful = sandbox.class(spec.clone()).await;
    spec["policy"] = json!({"unqualifiedNames": true});
    let consenting = sandbox.class(spec).await;

    let (own, generic) = (
        format!("CN={namespace}:default"),
        "CN=generated certificate for pod",
    );
    let names = format!(
        "web.{namespace}.svc.cluster.local web.{namespace}.svc web.{namespace} web localhost 127.0.0.1 ::1"
    );
    let opt_out = [
        ("keyrail.dev/subject", "generic"),
        ("keyrail.dev/short-names", "false"),
    ];
    for (class, more, subject, count) in [
        (&careful, &[][..], &*own, 2),
        (&consenting, &[], &own, 7),
        (&consenting, &opt_out, generic, 1),
    ] {
        let options = [&[("class", &**class), ("scope", "service=web")], more].concat();
        let leaf = scene.inline(&options).await.1.publish().await.leaf();
        assert_eq!(leaf.subject(), subject);
        assert_eq!(
            Vec::from_iter(leaf.names().iter().map(ToString::to_string)),
            Vec::from_iter(names.split(' ').take(count))
        );
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_pod_of_an_indexed_job_has_the_name_that_its_hostname_gives_it() {
    let scene = Scene::new().await;
    let pod = PodSpec::new("train-0-x7k2p")
        .with("hostname", "train-0")
        .with("subdomain", "workers");
    let volume = scene
        .place(pod.inline("tls", &[("scope", "pod")]))
        .await
        .1
        .publish()
        .await;
    let names = ["workers", "train-0-x7k2p.workers", "train-0.workers"];
    assert_eq!(
        volume.names(),
        names.map(|name| scene.sandbox.service_name(name))
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_in_place_volume_follows_its_listener_while_pod_listeners_stays() {
    let scene = Scene::new().await;
    let sandbox = &scene.sandbox;
    let claim = json!({
        "metadata": {"annotations": {"listeners.stackable.tech/listener-name": "public"}},
        "spec": {"storageClassName": "", "accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1"}}},
    });
    sandbox.objects(CLAIM).create("listener", claim).await;
    let listeners = sandbox.objects(LISTENER);
    listeners
        .create("public", json!({"spec": {"className": "external"}}))
        .await;
    let pod = PodSpec::new("web")
        .with_listener()
        .inline("tls", &[("scope", "listener-volume=listener")]);
    let (pod, mount) = scene.place(pod).await;
    sandbox.give_addresses(&pod, &["old.example"]).await;
    let volume = mount.publish().await;
    assert_eq!(volume.names(), ["DNS:old.example"]);
    for address in ["new.example", "newer.example"] {
        let ingress = json!({"address": address, "addressType": "Hostname", "ports": {}});
        listeners
            .patch_status("public", json!({"ingressAddresses": [ingress]}))
            .await;
        until("the new address", async || {
            volume.names() == [format!("DNS:{address}")]
        })
        .await;
    }
}
