//! A request that cannot be signed yet stays open, and its Pod is told why.

use keyrail_e2e::{
    PodSpec, Records, Sandbox,
    gate::{condition, gated_sandbox, is_held},
    kinds::{CLASS, POD_CERTIFICATE_REQUEST},
    openssl::Ca,
    plugin,
    pod_certificate::{answer, source, until_signer},
    soon, text, unique,
};
use serde_json::{Value, json};

fn asking(name: &str, class: &str) -> PodSpec {
    PodSpec::new(name).projecting([source(class, "tls", "ECDSAP256", 3600)])
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn each_fault_leaves_the_request_open_and_the_pod_starts_when_all_are_mended() {
    let (sandbox, class) = (Sandbox::new().await, unique("class"));
    let (classes, namespace) = (sandbox.cluster.all(CLASS), &sandbox.namespace);
    let names = |it: &str| json!({"keyrail.dev/dns-names": it});
    let pod = sandbox
        .create(asking("web", &class).annotated(names("a b")))
        .await;
    let tenant = plugin::as_user_with(&sandbox, "view").await;
    let until_told = async |reason, words| {
        sandbox.event(&pod, reason, &["volume tls: ", words]).await;
        let mut requests = sandbox.objects(POD_CERTIFICATE_REQUEST).list().await;
        requests.retain(|it| it["spec"]["podName"] == "web");
        assert!(!requests.is_empty() && requests.iter().all(|it| answer(it).is_empty()));
    };

    until_told("InvalidOption", "not a DNS name").await;
    sandbox
        .pods()
        .patch(
            "web",
            json!({"metadata": {"annotations": names("www.example.org")}}),
        )
        .await;

    until_told("WaitingForClass", "does not exist").await;
    plugin::until_it_explains(namespace, "web", "class", "does not exist", "secretclasses").await;
    let doomed = sandbox.create(asking("doomed", &class)).await;
    sandbox.event(&doomed, "WaitingForClass", &[]).await;
    sandbox.pods().delete("doomed").await;
    soon("the deletion", sandbox.pods().until_gone("doomed")).await;
    sandbox
        .create_cluster_wide(CLASS, &class, json!({"spec": sandbox.auto_tls(false)}))
        .await;

    until_told("NotASigner", "podCertificates.enabled").await;
    classes
        .patch(
            &class,
            json!({"spec": {"podCertificates": {"enabled": true}}}),
        )
        .await;

    // As for a CSI volume.
    until_told("InvalidOption", "policy.dnsNames").await;
    assert!(text(&Records::of(&pod, "refused").await["message"]).contains("www.example.org"));
    classes
        .patch(
            &class,
            json!({"spec": {"policy": {"dnsNames": ["*.example.org"]}}}),
        )
        .await;

    until_told("WaitingForCa", "does not exist").await;
    until_signer(&sandbox, &class, "WaitingForCa").await;
    plugin::until_first_line_has(&format!("web {tenant}"), "the CA of SecretClass").await;
    let ca = Ca::new("supplied", 30);
    sandbox
        .put_secret(
            "ca",
            json!({}),
            json!({"tls.crt": ca.certificate, "tls.key": ca.key}),
        )
        .await;

    sandbox.until_ready(&pod).await;
    let names = sandbox
        .exec(
            &pod,
            "openssl x509 -in /tls/tls.crt -noout -issuer -ext subjectAltName",
        )
        .unwrap();
    assert!(
        names.contains("supplied") && names.contains("DNS:www.example.org"),
        "{names}"
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_gate_holds_a_pod_until_its_class_is_a_signer() {
    let sandbox = gated_sandbox().await;
    let class = sandbox.quick_class(json!({})).await;
    sandbox.until_class(&class, "Serving").await;
    let pod = sandbox.create(asking("web", &class)).await;
    assert!(is_held(&pod));
    let says_why = |it: &Value| text(&condition(it)["message"]).contains("podCertificates.enabled");
    sandbox.pods().until("web", "to say why", says_why).await;
    plugin::until_it_explains(
        &sandbox.namespace,
        "web",
        "class",
        "signs no Pod",
        "kubectl patch",
    )
    .await;

    let enabled = json!({"spec": {"podCertificates": {"enabled": true}}});
    sandbox.cluster.all(CLASS).patch(&class, enabled).await;
    sandbox.until_ready(&pod).await;
}
