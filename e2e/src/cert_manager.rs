//! A class as cert-manager's issuer. The real cert-manager and its stand-in go through the same steps.

pub mod real;

use std::{fs, time::Duration};

use anyhow::ensure;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use keyrail_pki::Certificate;
use serde_json::{Value, json};

use crate::{
    Handshakes, PodSpec, Records, Sandbox, condition, eventually, eventually_within,
    kinds::{CERTIFICATE, CERTIFICATE_REQUEST, CLASS, SECRET},
    lay_over, name, openssl, plugin, run_advice, text,
};

/// The least that the class allows is four minutes.
const ROTATION_ENDS_IN: Duration = Duration::from_secs(420);

/// Creates a class with a P-256 CA that signs requests, and returns its name once it serves.
pub async fn issuing_class(sandbox: &Sandbox, more: Value) -> String {
    let mut spec = sandbox.auto_tls(true);
    spec["backend"]["autoTls"]["ca"]["keyGeneration"] = json!({"ecdsa": {"curve": "P-256"}});
    spec["certificateRequests"] = json!({"enabled": true});
    lay_over(&mut spec, more);
    let class = sandbox.class(spec).await;
    sandbox.until_class(&class, "Serving").await;
    class
}

pub fn issuer(class: &str) -> Value {
    json!({"group": "secrets.stackable.tech", "kind": "SecretClass", "name": class})
}

/// A new P-256 key, and its request for these DNS names. Both are PEM.
pub fn key_and_request(names: &[&str]) -> (String, String) {
    let directory = tempfile::tempdir().unwrap();
    let names = Vec::from_iter(names.iter().map(|it| format!("DNS:{it}"))).join(",");
    let arguments = "req -new -config /dev/null -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout key -subj /";
    let request = openssl::run(
        directory.path(),
        &format!("{arguments} -addext subjectAltName={names}"),
    );
    (
        fs::read_to_string(directory.path().join("key")).unwrap(),
        request.unwrap(),
    )
}

/// A CertificateRequest, as a program that needs no Certificate writes it.
pub fn request(issuer: Value, pem: &str) -> Value {
    json!({"spec": {"issuerRef": issuer, "request": BASE64_STANDARD.encode(pem)}})
}

pub async fn approve(sandbox: &Sandbox, request: &str) {
    let now = format!("{:.0}", Timestamp::now());
    let condition =
        json!({"type": "Approved", "status": "True", "reason": "Test", "lastTransitionTime": now});
    let requests = sandbox.objects(CERTIFICATE_REQUEST);
    requests
        .patch_status(request, json!({"conditions": [condition]}))
        .await;
}

/// Waits until the request's condition `Ready` has this reason and these words. Returns its message.
pub async fn until_answer(sandbox: &Sandbox, request: &str, reason: &str, words: &str) -> String {
    let fits = |it: &Value| {
        let ready = condition(it, "Ready");
        ready["reason"] == reason && text(&ready["message"]).contains(words)
    };
    let requests = sandbox.objects(CERTIFICATE_REQUEST);
    let answered = requests
        .until(request, &format!("to be {reason}: {words}"), fits)
        .await;
    text(&condition(&answered, "Ready")["message"]).to_owned()
}

/// The certificates in one key of a Secret, once that exists.
pub async fn in_secret(sandbox: &Sandbox, secret: &str, key: &str) -> Vec<Certificate> {
    sandbox
        .objects(SECRET)
        .until(secret, "to be written", |it| it["data"][key].is_string())
        .await;
    let pem = sandbox
        .cluster
        .secret_value(&sandbox.namespace, secret, key)
        .await;
    Certificate::all_from_pem(&pem).unwrap()
}

/// With the lifetimes of the example in cert-manager's manual.
async fn ask(sandbox: &Sandbox, class: &str, name: &str, host: &str) {
    let spec = json!({
        "secretName": name, "dnsNames": [host], "issuerRef": issuer(class),
        "duration": "2160h", "renewBefore": "360h", "privateKey": {"algorithm": "ECDSA", "size": 256},
    });
    sandbox
        .objects(CERTIFICATE)
        .create(name, json!({"spec": spec}))
        .await;
}

pub async fn only_names_of_its_own_or_of_the_policy_are_signed(sandbox: &Sandbox, class: &str) {
    let (own, developer) = (
        format!("shop.{}.svc", sandbox.namespace),
        format!("-n {}", sandbox.namespace),
    );
    ask(sandbox, class, "shop", &own).await;
    ask(sandbox, class, "theft", "db.bank.svc.cluster.local").await;
    ask(sandbox, class, "public", "shop.example.org").await;

    let leaf = in_secret(sandbox, "shop", "tls.crt").await.remove(0);
    assert_eq!(
        Vec::from_iter(leaf.names().iter().map(ToString::to_string)),
        [own]
    );
    assert_eq!(
        leaf.not_after()
            .duration_since(leaf.not_before())
            .as_hours(),
        15 * 24
    );
    until_answer(sandbox, "shop-1", "Issued", "it lasts 15d").await;
    let (status, said) = plugin::run(&format!("whois {}", leaf.serial())).await;
    assert!(
        status == 0 && said.contains("/shop-1 has it, for Certificate shop"),
        "{said}"
    );

    until_answer(sandbox, "theft-1", "Failed", "belongs to another namespace").await;
    plugin::until_first_line_has(&format!("{developer} cert/theft"), "another namespace").await;
    let wait = until_answer(sandbox, "public-1", "Pending", "policy.dnsNames").await;
    let said = plugin::until_first_line_has(&developer, "NotAllowed").await;
    assert!(
        said.contains("/public") && said.contains("/theft") && !said.contains("/shop\n"),
        "{said}"
    );
    run_advice(&wait);
    in_secret(sandbox, "public", "tls.crt").await;

    let mut records = Records::default();
    eventually("a record of each answer", async || {
        let all = records.all();
        let has = |request: &str, outcome: &str| {
            all.iter().any(|it| {
                let asked = &it["certificateRequest"];
                asked["namespace"] == sandbox.namespace
                    && asked["name"] == request
                    && it["outcome"] == outcome
                    && it["class"] == class
            })
        };
        ensure!(has("shop-1", "issued") && has("theft-1", "refused"));
        Ok(())
    })
    .await;
    assert!(!sandbox.objects(SECRET).exists("theft").await);
    let shop = sandbox.objects(CERTIFICATE).get("shop").await;
    assert_eq!(shop["status"]["revision"], 1, "it is renewed over and over");
}

/// `lagging` has what cannot be issued again, as the status is to name it. `remove` takes that away.
pub async fn no_handshake_fails_through_a_rotation(
    sandbox: &Sandbox,
    class: &str,
    lagging: Value,
    remove: impl AsyncFn(),
) {
    ask(
        sandbox,
        class,
        "web",
        &format!("web.{}.svc", sandbox.namespace),
    )
    .await;
    let old = in_secret(sandbox, "web", "ca.crt").await;
    let with_secret =
        |server: PodSpec| server.volume("tls", "secret", json!({"secretName": "web"}));
    let handshakes = Handshakes::between(sandbox, with_secret, &[("class", class)]).await;
    handshakes.until_more_succeed(Handshakes::RELOADING).await;

    sandbox.begin_rotation(class, "1m").await;
    let classes = sandbox.cluster.all(CLASS);
    eventually_within(ROTATION_ENDS_IN, "the rotation to name what lags", async || {
        let rotation = classes.get(class).await["status"]["rotation"].take();
        let found = json!({"pods": rotation["laggingPods"], "certificates": rotation["laggingCertificates"]});
        ensure!(found == lagging, "it is {rotation}");
        Ok(())
    })
    .await;
    plugin::until_doctor_finds(&format!("secretclass/{class}"), &sandbox.namespace).await;
    remove().await;
    let is_complete = |it: &Value| it["status"]["rotation"]["phase"] == "Complete";
    classes
        .until(class, "to complete its rotation", is_complete)
        .await;

    let new = in_secret(sandbox, "web", "ca.crt").await;
    assert!(new.len() == 1 && new != old, "the old CA is still trusted");
    handshakes.until_more_succeed(Handshakes::RELOADING).await;
    handshakes.assert_none_failed();
    let web = sandbox.objects(CERTIFICATE).get("web").await;
    assert_eq!(
        web["status"]["revision"],
        4,
        "{} was not issued once for each step",
        name(&web)
    );
}
