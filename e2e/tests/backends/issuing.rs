//! A class as the issuer of a stand-in for cert-manager.

use keyrail_e2e::{
    Sandbox,
    cert_manager::{self, approve, issuer, issuing_class, key_and_request, request, until_answer},
    kinds::CERTIFICATE_REQUEST,
    run_advice,
};
use serde_json::json;

use crate::requester;

async fn ask_alone(sandbox: &Sandbox, name: &str, class: &str, is_ca: bool) {
    let (_, pem) = key_and_request(&[&format!("{name}.{}.svc", sandbox.namespace)]);
    let mut request = request(issuer(class), &pem);
    request["spec"]["isCA"] = is_ca.into();
    sandbox
        .objects(CERTIFICATE_REQUEST)
        .create(name, request)
        .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn each_wait_and_refusal_has_its_cause_on_the_request() {
    let sandbox = Sandbox::new().await;
    let _requester = requester::start(&sandbox).await;
    let class = issuing_class(&sandbox, json!({"certificateRequests": {"enabled": false}})).await;
    // The issuer looks for cert-manager's CRDs only each minute, unless a class signs its requests.
    let other = Sandbox::new().await;
    issuing_class(&other, json!({})).await;

    ask_alone(&sandbox, "lone", &class, false).await;
    ask_alone(&sandbox, "ca", &class, true).await;
    ask_alone(&sandbox, "lost", "no-such-class", false).await;
    until_answer(&sandbox, "lone", "Pending", "keyrail-approve").await;
    for request in ["lone", "ca", "lost"] {
        approve(&sandbox, request).await;
    }
    until_answer(&sandbox, "ca", "Failed", "remove isCA").await;
    until_answer(&sandbox, "lost", "Pending", "does not exist").await;
    run_advice(&until_answer(&sandbox, "lone", "Pending", "NotASigner").await);
    until_answer(&sandbox, "lone", "Issued", &class).await;
    sandbox.objects(CERTIFICATE_REQUEST).delete_all().await;

    cert_manager::only_names_of_its_own_or_of_the_policy_are_signed(&sandbox, &class).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_secret_follows_a_hurried_rotation_and_a_lone_request_lags() {
    let sandbox = Sandbox::new().await;
    let _requester = requester::start(&sandbox).await;
    let class = issuing_class(&sandbox, json!({})).await;
    ask_alone(&sandbox, "lone", &class, false).await;
    approve(&sandbox, "lone").await;
    until_answer(&sandbox, "lone", "Issued", &class).await;

    let lagging = json!({"pods": null, "certificates": [format!("CertificateRequest {}/lone", sandbox.namespace)]});
    let remove = async || sandbox.objects(CERTIFICATE_REQUEST).delete("lone").await;
    cert_manager::no_handshake_fails_through_a_rotation(&sandbox, &class, lagging, remove).await;
}
