//! A class as the issuer of the real cert-manager, with its webhook and its CSI driver.

mod driver;
mod installation;

use keyrail_e2e::{
    PodSpec, Sandbox, Volume,
    cert_manager::{self, in_secret, issuing_class, until_answer},
    kinds::{CERTIFICATE, Kind},
    text,
};
use serde_json::json;

use self::{driver::Driver, installation::Installation};

const INGRESS: Kind = Kind("networking.k8s.io/v1", "Ingress", "ingresses");

#[tokio::test]
#[ignore = "needs `cargo xtask interop`"]
async fn certificates_an_ingress_and_a_volume_are_signed_and_follow_a_rotation() {
    let sandbox = Sandbox::new().await;
    let (namespace, class) = (&sandbox.namespace, issuing_class(&sandbox, json!({})).await);
    let installation = Installation::start(&sandbox).await;

    // An approver other than the one that the base names must wait, with the cause.
    let stranger = installation.controller("stranger").await;
    let host = format!("ingress.{namespace}.svc");
    let annotations = json!({
        "cert-manager.io/issuer": class,
        "cert-manager.io/issuer-kind": "SecretClass",
        "cert-manager.io/issuer-group": "secrets.stackable.tech",
    });
    let spec =
        json!({"tls": [{"hosts": [host], "secretName": "ingress"}], "rules": [{"host": host}]});
    let ingress = json!({"metadata": {"annotations": annotations}, "spec": spec});
    sandbox.objects(INGRESS).create("web", ingress).await;
    until_answer(&sandbox, "ingress-1", "Pending", "keyrail-approve").await;
    drop(stranger);
    let _controller = installation.controller("cert-manager").await;
    let leaf = in_secret(&sandbox, "ingress", "tls.crt").await.remove(0);
    assert_eq!(leaf.names()[0].to_string(), host);

    cert_manager::only_names_of_its_own_or_of_the_policy_are_signed(&sandbox, &class).await;

    let _driver = Driver::start(&sandbox).await;
    let attributes = json!({
        "csi.cert-manager.io/issuer-name": class,
        "csi.cert-manager.io/issuer-kind": "SecretClass",
        "csi.cert-manager.io/issuer-group": "secrets.stackable.tech",
        "csi.cert-manager.io/dns-names": "${POD_NAME}.${POD_NAMESPACE}.svc.cluster.local",
        "csi.cert-manager.io/fs-group": "1000",
    });
    let source = json!({"driver": driver::NAME, "readOnly": true, "volumeAttributes": attributes});
    let pod = sandbox
        .create(PodSpec::new("theirs").volume("tls", "csi", source))
        .await;
    let volume = Volume::of(&sandbox.until_ready(&pod).await, "tls");
    volume.check().unwrap();
    assert_eq!(volume.names(), [sandbox.service_name("theirs")]);

    let lagging = json!({"pods": [format!("{namespace}/theirs")], "certificates": null});
    let remove = async || {
        sandbox.pods().delete("theirs").await;
        sandbox.pods().until_gone("theirs").await;
    };
    cert_manager::no_handshake_fails_through_a_rotation(&sandbox, &class, lagging, remove).await;
    let cas = in_secret(&sandbox, "web", "ca.crt").await;
    for certificate in sandbox
        .objects(CERTIFICATE)
        .list()
        .await
        .iter()
        .filter(|it| it["status"]["revision"].is_u64())
    {
        assert_eq!(
            in_secret(&sandbox, text(&certificate["spec"]["secretName"]), "ca.crt").await,
            cas
        );
    }
}
