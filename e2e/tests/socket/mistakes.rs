//! Mistakes in CAs, roots, copied Secrets, options and policies: each is mended or named where its
//! author looks. The library crates' tests have more of each kind.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_e2e::{
    PodSpec, Sandbox,
    kinds::{CLASS, CONFIG_MAP, Kind, TRUST_STORE},
    openssl::{self, Ca},
    text, unique,
};
use keyrail_pki::Certificate;
use serde_json::{Value, json};

use crate::Scene;

async fn until_condition(sandbox: &Sandbox, kind: Kind, name: &str, status: &str, words: &[&str]) {
    let objects = if kind.1 == CLASS.1 {
        sandbox.cluster.all(kind)
    } else {
        sandbox.objects(kind)
    };
    let says = |object: &Value| {
        let ready = &object["status"]["conditions"][0];
        ready["status"] == status
            && words
                .iter()
                .all(|word| text(&ready["message"]).contains(word))
    };
    objects
        .until(name, &format!("to say {words:?}"), says)
        .await;
}

fn der(pem: &str) -> Vec<u8> {
    Certificate::from_pem(pem.as_bytes())
        .unwrap()
        .der()
        .to_vec()
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn each_root_is_read_or_named_on_the_class_and_the_trust_store() {
    let scene = Scene::new().await;
    let sandbox = &scene.sandbox;
    let [a, b, c, d, rejected, misnamed] =
        ["a", "b", "c", "d", "rejected", "misnamed"].map(|name| Ca::new(name, 30).certificate);
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("root"), rejected).unwrap();
    let rejected = openssl::run(
        directory.path(),
        "x509 -in root -addreject serverAuth -addreject clientAuth",
    )
    .unwrap();
    let roots = json!({
        "data": {"1.crt": a.clone() + b.split("-----END").next().unwrap(), "3.crt": rejected, "cacert.pem": misnamed},
        "binaryData": {"2.der": BASE64_STANDARD.encode([der(&c), der(&d)].concat())},
    });
    sandbox.objects(CONFIG_MAP).create("roots", roots).await;
    let place = json!({"name": "roots", "namespace": sandbox.namespace});
    let class = sandbox
        .quick_class(json!({"additionalTrustRoots": [{"configMap": place}]}))
        .await;
    sandbox
        .objects(TRUST_STORE)
        .create("trust", json!({"spec": {"secretClassName": class}}))
        .await;

    let (pod, mount) = scene.inline(&[("class", &class)]).await;
    let trust = mount.publish().await.trust();
    assert_eq!(
        Vec::from_iter(trust[1..].iter().map(Certificate::to_pem)),
        [a, b, c, d]
    );
    let words = ["key 3.crt", "CN=rejected", "key cacert.pem"];
    sandbox.event(&pod, "TrustRootSkipped", &words[..2]).await;
    until_condition(sandbox, CLASS, &class, "True", &words).await;
    until_condition(sandbox, TRUST_STORE, "trust", "True", &words).await;
    sandbox
        .objects(CONFIG_MAP)
        .patch(
            "roots",
            json!({"data": {"3.crt": null, "cacert.pem": null}}),
        )
        .await;
    let is_clean =
        |store: &Value| store["status"]["conditions"][0]["message"] == "the ConfigMap is current";
    sandbox
        .objects(TRUST_STORE)
        .until("trust", "to drop its warnings", is_clean)
        .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn the_class_says_what_is_wrong_with_its_ca_and_serves_if_any_client_would_accept_it() {
    let scene = Scene::new().await;
    let directory = tempfile::tempdir().unwrap();
    let request = "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -subj /CN=bare";
    let bare = openssl::run(
        directory.path(),
        &format!("{request} -addext subjectKeyIdentifier=none -addext authorityKeyIdentifier=none"),
    )
    .unwrap();
    let key = fs::read_to_string(directory.path().join("key")).unwrap();
    let class = scene
        .supplied(json!({"0.ca.crt": bare, "0.ca.key": key}))
        .await;
    until_condition(
        &scene.sandbox,
        CLASS,
        &class,
        "True",
        &["no basicConstraints", "no subjectKeyIdentifier"],
    )
    .await;
    scene.inline(&[("class", &class)]).await.1.publish().await;

    for (certificate, key, words) in [
        (
            BASE64_STANDARD.encode(&bare),
            key.clone(),
            ["0.ca.crt", "base64 twice"],
        ),
        (
            bare.clone(),
            key.replace('\n', r"\n"),
            ["0.ca.key", "real line breaks"],
        ),
    ] {
        let class = scene
            .supplied(json!({"0.ca.crt": certificate, "0.ca.key": key}))
            .await;
        until_condition(&scene.sandbox, CLASS, &class, "False", &words).await;
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_copied_chain_is_put_in_order_and_a_missing_ca_is_asked_for_by_its_name() {
    let scene = Scene::new().await;
    let sandbox = &scene.sandbox;
    let under = |name, parent| {
        Ca::with(
            &format!("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={name}"),
            Some(parent),
        )
    };
    let root = Ca::new("root", 30);
    let middle = under("middle", &root);
    let leaf = under("leaf", &middle);
    let keys =
        json!({"tls.crt": middle.certificate.clone() + &leaf.certificate, "tls.key": leaf.key});
    let class = sandbox.copying_class(keys.clone()).await;

    let (pod, mount) = scene
        .claim(&[("class", &class), ("format", "tls-pkcs12")])
        .await;
    let call = mount.begin();
    sandbox
        .event(&pod, "WaitingForSecret", &["has no key ca.crt"])
        .await;
    let mut keys = keys;
    keys["ca.crt"] = root.certificate.into();
    sandbox.put_source(&class, keys).await;
    call.await.unwrap().unwrap();
    let listing = mount
        .volume
        .openssl("pkcs12 -in keystore.p12 -passin pass: -nokeys")
        .unwrap();
    let subjects = listing
        .lines()
        .filter(|line| line.starts_with("subject"))
        .filter_map(|line| line.rsplit([' ', '=']).next());
    assert_eq!(Vec::from_iter(subjects), ["leaf", "middle", "root"]);

    let volume = scene
        .inline(&[("class", &class), ("keyrail.dev/combined-name", "tls.pem")])
        .await
        .1
        .publish()
        .await;
    assert!(
        volume
            .read("tls.pem")
            .starts_with(&(leaf.certificate + &middle.certificate + "-----BEGIN PRIVATE KEY"))
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_key_that_is_no_option_gets_the_right_one_suggested() {
    let scene = Scene::new().await;
    let meant = [
        ("scope", "secrets.stackable.tech/scope"),
        ("keyrail.io/spiffe", "keyrail.dev/spiffe"),
        ("csi.cert-manager.io/dns-names", "keyrail.dev/dns-names"),
        ("keyrail.dev/scope", "secrets.stackable.tech/scope"),
        (
            "keyrail.dev/duration",
            "secrets.stackable.tech/backend.autotls.cert.lifetime",
        ),
    ];
    for (pod, place) in [
        (
            PodSpec::new("inline").inline("tls", &[]),
            "csi/volumeAttributes",
        ),
        (
            PodSpec::new("claim").claim("tls", &[]),
            "ephemeral/volumeClaimTemplate/metadata/annotations",
        ),
    ] {
        let mut pod = pod;
        let options = pod
            .manifest
            .pointer_mut(&format!("/spec/volumes/0/{place}"))
            .unwrap();
        meant
            .iter()
            .for_each(|(typed, _)| options[*typed] = "x".into());
        let (pod, mount) = scene.place(pod).await;
        mount.publish().await;
        for (typed, right) in meant {
            scene
                .sandbox
                .event(
                    &pod,
                    "UnknownOption",
                    &[&format!("{typed:?}"), &format!("mean {right}?")],
                )
                .await;
        }
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_doubtful_value_is_read_as_meant_or_warned_of() {
    let scene = Scene::new().await;
    let sandbox = &scene.sandbox;
    let mut spec = sandbox.auto_tls(true);
    spec["backend"]["autoTls"]["ca"]["keyGeneration"] = json!({"ecdsa": {"curve": "P-256"}});
    spec["policy"] = json!({"dnsNames": ["*.x"]});
    let class = sandbox.class(spec).await;
    let options = [
        ("class", &*class),
        ("keyrail.dev/key-mode", "416"),
        ("scope", "service=web."),
        ("keyrail.dev/dns-names", "A.x, a.x"),
    ];
    let volume = scene.inline(&options).await.1.publish().await;
    assert_eq!(volume.mode("tls.key"), 0o640);
    assert_eq!(
        volume.names(),
        [sandbox.service_name("web"), "DNS:a.x".to_owned()]
    );

    sandbox
        .put_secret(
            "passwords",
            Value::Null,
            json!({"marked": "\u{feff}secret\r\n", "foreign": "s\u{e9}same"}),
        )
        .await;
    let stores = async |key| {
        scene
            .claim(&[
                ("class", &class),
                ("format", "tls-pkcs12"),
                ("keyrail.dev/pkcs12-password-secret", key),
            ])
            .await
    };
    let volume = stores("passwords/marked").await.1.publish().await;
    assert_eq!(
        crate::pkcs12::entries(&volume, "keystore.p12", "secret"),
        ["1 PrivateKeyEntry"]
    );
    let (pod, mount) = stores("passwords/foreign").await;
    mount.publish().await;
    assert!(
        !sandbox
            .event(&pod, "SuspiciousOption", &["Java", "ASCII"])
            .await
            .contains("same")
    );
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_policy_that_cannot_work_is_refused_at_apply() {
    let sandbox = Sandbox::new().await;
    for (policy, fix) in [
        (json!({"ipRanges": ["banana"]}), "10.0.0.0/8"),
        (
            json!({"spiffeTrustDomain": "spiffe://Example.com"}),
            "no `spiffe://`",
        ),
        (
            json!({"dnsNames": ["*.{Namespace}.example"]}),
            "`{namespace}`",
        ),
        (
            json!({"listenerNames": ["a.example, b.example"]}),
            "one host name",
        ),
        (json!({"namespaces": ["a,b"]}), "one namespace"),
    ] {
        let mut spec = sandbox.auto_tls(false);
        spec["policy"] = policy;
        let refusal = sandbox
            .cluster
            .all(CLASS)
            .try_create(&unique("class"), json!({"spec": spec}))
            .await
            .unwrap_err();
        assert!(refusal.to_string().contains(fix), "{refusal}");
    }
}
