//! certManager, against the stand-in in `signer`.

use std::time::Duration;

use anyhow::ensure;
use jiff::{SignedDuration, Timestamp};
use keyrail_api::pod::RESTART_ANNOTATION;
use keyrail_e2e::{
    Mount, PodSpec, Records, Sandbox, Volume, eventually, eventually_within, kinds::SECRET, name,
    promptly, text, uid, until,
};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use serde_json::{Value, json};

use crate::{
    Scene,
    signer::{self, CERTIFICATE, Mood, REQUEST, Signer},
};

const HOUR: Mood = Mood::Signs(3600);

fn backend() -> Value {
    let issuer = json!({"kind": "ClusterIssuer", "name": "corporate"});
    json!({"certManager": {"issuer": issuer, "keyGeneration": {"ecdsa": {"curve": "P-256"}}}})
}

async fn scene(mood: Mood) -> (Scene, Signer) {
    let sandbox = Sandbox::new().await;
    let signer = Signer::start(&sandbox, mood).await;
    (Scene::new(sandbox, backend()).await, signer)
}

/// A call can fail while csi-node's watch still shows an earlier Pod of the same name.
async fn publish_like_a_kubelet(mount: Mount) -> Volume {
    eventually("the mount", async || Ok(mount.try_publish().await?)).await;
    mount.volume
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_real_pod_waits_for_a_missing_cert_manager_and_over_two_minutes_for_one_request() {
    let sandbox = Sandbox::new().await;
    signer::uninstall(&sandbox.cluster).await;
    // As secret-operator's users have it.
    let class = sandbox
        .class(json!({"backend": {"certManager": {"issuer": {"kind": "Issuer", "name": "ca"}}}}))
        .await;
    let pod = sandbox
        .create(PodSpec::new("web").claim("tls", &[("class", &class), ("scope", "service=web")]))
        .await;
    sandbox
        .event(&pod, "CertManagerMissing", &["not installed"])
        .await;

    let signer = Signer::start(&sandbox, Mood::Pends("Referenced issuer is not ready")).await;
    sandbox
        .event(
            &pod,
            "WaitingForCertificate",
            &["Issuer ca", "Referenced issuer is not ready"],
        )
        .await;
    let asked = sandbox.objects(CERTIFICATE).get("web-tls").await;
    let asked_at: Timestamp = text(&asked["metadata"]["creationTimestamp"])
        .parse()
        .unwrap();
    eventually_within(
        Duration::from_secs(400),
        "the kubelet's first call to end",
        async || {
            ensure!(Timestamp::now() > asked_at + SignedDuration::from_secs(121));
            ensure!(!sandbox.mount_failures(&pod).await.is_empty());
            Ok(())
        },
    )
    .await;
    signer.now(HOUR);
    sandbox.until_ready(&pod).await;
    assert_eq!(
        sandbox
            .exec(&pod, "cd /tls; openssl verify -CAfile ca.crt tls.crt")
            .unwrap(),
        "tls.crt: OK\n"
    );
    let record = Records::of(&pod, "issued").await;
    let serial = sandbox.exec(&pod, "openssl x509 -in /tls/tls.crt -noout -serial");
    let recorded = format!("serial={}\n", text(&record["certificate"]["serial"]));
    assert_eq!(serial.unwrap().to_lowercase(), recorded);
    assert_eq!(record["backend"], "certManager");
    let signed = sandbox.objects(CERTIFICATE).get("web-tls").await;
    assert_eq!(
        (uid(&signed), &signed["metadata"]["generation"]),
        (uid(&asked), &json!(1))
    );
    assert_eq!(sandbox.objects(REQUEST).list().await.len(), 1);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_wait_for_approval_is_named_and_an_issuer_that_needs_a_common_name_gets_one() {
    let (scene, signer) = scene(Mood::AwaitsApproval).await;
    let (pod, mount) = scene.inline("web", &[("scope", "service=web")]).await;
    let call = mount.begin();
    scene
        .sandbox
        .event(
            &pod,
            "WaitingForCertificate",
            &["waiting for approval", "cmctl approve", "web-data-1"],
        )
        .await;
    signer.now(Mood::SignsNamed(3600));
    call.await.unwrap().unwrap();
    let subject = mount
        .volume
        .openssl("x509 -in tls.crt -noout -subject")
        .unwrap();
    assert!(
        subject.contains(&format!(
            "web.{}.svc.cluster.local",
            scene.sandbox.namespace
        )),
        "{subject}"
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_volume_that_outlives_its_certificate_is_renewed_in_place() {
    let (scene, signer) = scene(Mood::Signs(12)).await;
    let volume = scene
        .inline("web", &[("scope", "service=web,node")])
        .await
        .1
        .publish()
        .await;
    let (first, names) = (volume.leaf(), volume.names());
    signer.now(HOUR);
    until("the first certificate to expire", async || {
        Timestamp::now() > first.not_after()
    })
    .await;
    let is_renewed =
        async || volume.leaf().not_after() > first.not_after() + SignedDuration::from_mins(30);
    until("the renewal to reach the volume", is_renewed).await;
    volume.check().unwrap();
    assert_eq!((volume.names(), names.len()), (names, 3));
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_outside_issuers_failure_is_named_and_the_restart_follows_what_it_then_grants() {
    let (scene, signer) = scene(Mood::Fails("the quota is used up")).await;
    let issuer =
        json!({"kind": "AWSPCAClusterIssuer", "name": "pca", "group": "awspca.cert-manager.io"});
    scene
        .change_class(json!({"certManager": {"issuer": issuer}}))
        .await;
    let options = [
        ("scope", "service=web"),
        ("backend.cert-manager.cert.lifetime", "30d"),
        ("format", "tls-pkcs12"),
    ];
    let (pod, mount) = scene
        .place(PodSpec::new("web").claim("data", &scene.options(&options)))
        .await;
    let call = mount.begin();
    scene
        .sandbox
        .event(
            &pod,
            "CertificateFailed",
            &["AWSPCAClusterIssuer pca", "the quota is used up"],
        )
        .await;
    signer.now(HOUR);
    call.await.unwrap().unwrap();
    mount
        .volume
        .openssl("pkcs12 -in keystore.p12 -passin pass: -noout")
        .unwrap();

    let certificate = scene.sandbox.objects(CERTIFICATE).get("web-data").await;
    assert_eq!(
        (
            &certificate["spec"]["issuerRef"],
            text(&certificate["spec"]["duration"])
        ),
        (&issuer, "2592000s")
    );
    let restart = |pod: &Value| {
        let mut annotations = pod["metadata"]["annotations"]
            .as_object()
            .into_iter()
            .flatten();
        text(
            annotations
                .find(|(key, _)| key.starts_with(RESTART_ANNOTATION))?
                .1,
        )
        .parse::<Timestamp>()
        .ok()
    };
    let annotated = scene
        .sandbox
        .pods()
        .until("web", "to have a restart time", |pod| {
            restart(pod).is_some()
        })
        .await;
    let [renewal, expiry] =
        ["renewalTime", "notAfter"].map(|time| text(&certificate["status"][time]).parse().ok());
    assert!(renewal < restart(&annotated) && restart(&annotated) < expiry);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_pod_that_returns_gets_its_old_certificate_only_if_it_asks_for_the_same() {
    let (scene, signer) = scene(HOUR).await;
    let come_and_go = async || {
        let leaf =
            publish_like_a_kubelet(scene.inline("web-0", &[("scope", "service=old")]).await.1)
                .await
                .leaf();
        scene.sandbox.pods().delete_now("web-0").await;
        leaf
    };
    assert_eq!(come_and_go().await, come_and_go().await);

    signer.now(Mood::Pends("later"));
    let (pod, mount) = scene.inline("web-0", &[("scope", "service=new")]).await;
    let (volume, ()) = tokio::join!(publish_like_a_kubelet(mount), async {
        scene
            .sandbox
            .event(&pod, "WaitingForCertificate", &["later"])
            .await;
        signer.now(HOUR);
    });
    assert_eq!(volume.names(), [scene.sandbox.service_name("new")]);
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn only_certificates_of_pods_that_stay_away_are_removed() {
    let (scene, _signer) = scene(HOUR).await;
    scene
        .change_class(json!({"certManager": {"unusedCertificateRetention": "10s"}}))
        .await;
    let pods = scene.sandbox.pods();
    for pod in ["stays", "unscheduled", "goes"] {
        scene
            .inline(pod, &[])
            .await
            .1
            .publish()
            .await
            .check()
            .unwrap();
    }
    pods.delete_now("unscheduled").await;
    let nowhere = PodSpec::new("unscheduled").with("nodeSelector", json!({"no": "where"}));
    scene
        .sandbox
        .create(nowhere.inline("data", &scene.options(&[])))
        .await;
    pods.delete_now("goes").await;
    for objects in [CERTIFICATE, SECRET].map(|kind| scene.sandbox.objects(kind)) {
        objects.until_gone("goes-data").await;
        assert_eq!(
            Vec::from_iter(objects.list().await.iter().map(name)),
            ["stays-data", "unscheduled-data"]
        );
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn secret_operators_certificates_are_taken_over_and_no_one_elses() {
    let (scene, _signer) = scene(HOUR).await;
    let spec = |name: &str| {
        let key = json!({"algorithm": "RSA", "size": 2048});
        json!({"secretName": name, "secretTemplate": {}, "dnsNames": ["old.example.com"], "privateKey": key})
    };
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(
        "cert-manager.io",
        "v1",
        "Certificate",
    ));
    let (client, namespace) = (
        scene.sandbox.cluster.client.clone(),
        &scene.sandbox.namespace,
    );
    let old = Patch::Apply(
        json!({"apiVersion": CERTIFICATE.0, "kind": CERTIFICATE.1, "metadata": {"name": "old-data"}, "spec": spec("old-data")}),
    );
    let manager = PatchParams::apply("secrets.stackable.tech/backend.cert-manager");
    kube::Api::<DynamicObject>::namespaced_with(client, namespace, &kind)
        .patch("old-data", &manager, &old)
        .await
        .unwrap();
    scene
        .sandbox
        .objects(SECRET)
        .until("old-data", "to be signed", |_| true)
        .await;
    let volume = scene
        .inline("old", &[("scope", "service=web")])
        .await
        .1
        .publish()
        .await;
    assert_eq!(volume.names(), [scene.sandbox.service_name("web")]);

    let certificate = scene
        .sandbox
        .objects(CERTIFICATE)
        .create("a-data", json!({"spec": spec("elsewhere")}))
        .await;
    scene
        .sandbox
        .objects(SECRET)
        .create("b-data", json!({"stringData": {"password": "mine"}}))
        .await;
    for (name, kind) in [("a", "Certificate"), ("b", "Secret")] {
        let (pod, mount) = scene.inline(name, &[]).await;
        let call = mount.begin();
        scene
            .sandbox
            .event(
                &pod,
                "NameTaken",
                &[&format!("{kind} {namespace}/{name}-data")],
            )
            .await;
        scene.sandbox.pods().delete(name).await;
        promptly("the deleting Pod", call)
            .await
            .unwrap()
            .unwrap_err();
    }
    assert_eq!(
        scene.sandbox.objects(CERTIFICATE).get("a-data").await["spec"],
        certificate["spec"]
    );
    assert!(!scene.sandbox.objects(CERTIFICATE).exists("b-data").await);
}
