//! cert-manager's controller, with its CA and Vault issuers.

use jiff::Timestamp;
use keyrail_e2e::{
    PodSpec, Sandbox, Volume,
    cert_manager::{approve, real},
    kinds::{CERTIFICATE, CERTIFICATE_REQUEST, ISSUER, SECRET},
    name,
    openssl::Ca,
    outside::{Server, given},
    until,
};
use serde_json::{Value, json};

use crate::vault::{ROOT_TOKEN, Vault};

async fn start(sandbox: &Sandbox, controllers: &str) -> Server {
    real::define(sandbox, &given("cert-manager-crds")).await;
    real::controller(
        sandbox,
        &given("cert-manager"),
        None,
        &[&format!("--controllers={controllers}")],
    )
}

async fn class(sandbox: &Sandbox, issuer: Value) -> String {
    sandbox
        .objects(ISSUER)
        .create("signer", json!({"spec": issuer}))
        .await;
    let settings =
        json!({"issuer": {"kind": "Issuer", "name": "signer"}, "unusedCertificateRetention": "5s"});
    sandbox
        .class(json!({"backend": {"certManager": settings}}))
        .await
}

#[tokio::test]
#[ignore = "needs `cargo xtask interop`"]
async fn ca_issuer_signs_and_renews_once_approved_and_nothing_is_left() {
    let (sandbox, ca) = (Sandbox::new().await, Ca::new("corporate", 30));
    let _controller = start(&sandbox, "*,-certificaterequests-approver").await;
    sandbox
        .put_secret(
            "ca",
            Value::Null,
            json!({"tls.crt": ca.certificate, "tls.key": ca.key}),
        )
        .await;
    let class = class(&sandbox, json!({"ca": {"secretName": "ca"}})).await;
    let pod = sandbox
        .create(PodSpec::new("web").inline("tls", &[("class", &class), ("scope", "service=web")]))
        .await;
    sandbox
        .event(
            &pod,
            "WaitingForCertificate",
            &["waiting for approval", "web-tls-1"],
        )
        .await;
    approve(&sandbox, "web-tls-1").await;
    let volume = Volume::of(&sandbox.until_ready(&pod).await, "tls");
    volume.check().unwrap();
    assert_eq!(volume.names(), [sandbox.service_name("web")]);
    let certificate = sandbox.objects(CERTIFICATE).get("web-tls").await;
    assert!(certificate["spec"]["commonName"].is_null());

    // As `cmctl renew` does.
    let (first, mut conditions) = (
        volume.leaf(),
        certificate["status"]["conditions"]
            .as_array()
            .unwrap()
            .clone(),
    );
    conditions
        .push(json!({"type": "Issuing", "status": "True", "reason": "ManuallyTriggered", "observedGeneration": 1}));
    sandbox
        .objects(CERTIFICATE)
        .patch_status("web-tls", json!({"conditions": conditions}))
        .await;
    sandbox
        .objects(CERTIFICATE_REQUEST)
        .until("web-tls-2", "to be made", |_| true)
        .await;
    approve(&sandbox, "web-tls-2").await;
    until("the renewal to reach the volume", async || {
        volume.leaf() != first
    })
    .await;
    volume.check().unwrap();

    sandbox.pods().delete("web").await;
    sandbox.objects(CERTIFICATE).until_gone("web-tls").await;
    sandbox.objects(SECRET).until_gone("web-tls").await;
    until("the requests to go", async || {
        sandbox.objects(CERTIFICATE_REQUEST).list().await.is_empty()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask interop`"]
async fn vault_issuer_gets_the_common_name_that_its_default_role_needs_and_renews() {
    let (sandbox, vault) = tokio::join!(Sandbox::new(), Vault::start());
    let _controller = start(&sandbox, "*").await;
    vault.run("secrets enable pki", &[]);
    vault.run(
        "write pki/root/generate/internal common_name=corporate ttl=24h",
        &[],
    );
    vault.run("write pki/roles/pods allow_any_name=true max_ttl=90s", &[]);
    sandbox
        .put_secret("token", Value::Null, json!({"token": ROOT_TOKEN}))
        .await;
    let auth = json!({"tokenSecretRef": {"name": "token", "key": "token"}});
    let class = class(
        &sandbox,
        json!({"vault": {"server": vault.url, "path": "pki/sign/pods", "auth": auth}}),
    )
    .await;
    let pod = PodSpec::new("web").inline("named", &[("class", &class), ("scope", "service=web")]);
    let pod = sandbox
        .until_ready(
            &sandbox
                .create(pod.inline("bare", &[("class", &class)]))
                .await,
        )
        .await;

    let host = format!("web.{}.svc.cluster.local", sandbox.namespace);
    for (volume, common_name) in [
        ("named", host.as_str()),
        ("bare", "generated-certificate-for-pod"),
    ] {
        let subject = Volume::of(&pod, volume)
            .openssl("x509 -in tls.crt -noout -subject")
            .unwrap();
        assert!(subject.contains(common_name), "{subject}");
    }
    let volume = Volume::of(&pod, "named");
    let first = volume.leaf();
    until(
        "cert-manager's own renewal to reach the volume",
        async || volume.leaf() != first,
    )
    .await;
    assert!(Timestamp::now() < first.not_after());
    volume.check().unwrap();
    sandbox.pods().delete(name(&pod)).await;
    sandbox.objects(SECRET).until_gone("web-named").await;
}
