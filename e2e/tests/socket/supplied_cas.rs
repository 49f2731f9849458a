//! CAs as people bring them.

use std::fs;

use jiff::{SignedDuration, Timestamp};
use keyrail_e2e::{
    name,
    openssl::{self, Ca},
};
use keyrail_pki::{Authority, Certificate, KeyType};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use crate::{LIFETIME, Scene};

const EC: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 30";

fn pair(ca: &Ca) -> Value {
    json!({"0.ca.crt": ca.certificate, "0.ca.key": ca.key})
}

/// With its key in PKCS#1 or SEC1.
fn traditional(ca: Ca) -> Ca {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("key"), &ca.key).unwrap();
    Ca {
        key: openssl::run(directory.path(), "pkey -in key -traditional").unwrap(),
        ..ca
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn every_kind_of_key_file_and_subject_signs() {
    let scene = Scene::new().await;
    let from_windows = |pem: &str| {
        format!("\u{feff}Bag Attributes\n    friendlyName: ca\n{pem}\nsaved on Monday")
            .replace('\n', "\r\n")
    };
    let rsa = traditional(Ca::with(
        "-newkey rsa:2048 -days 30 -subj /DC=com/DC=corp/OU=a/OU=b/CN=Corp",
        None,
    ));
    let sec1 = traditional(Ca::with(
        "-newkey ec -pkeyopt ec_paramgen_curve:P-384 -days 30 -utf8 -subj /O=Müller+CN=CA",
        None,
    ));
    let edwards = Ca::with("-newkey ed25519 -days 30 -subj /CN=Edwards", None);
    assert!(rsa.key.contains("RSA PRIVATE KEY") && sec1.key.contains("EC PRIVATE KEY"));
    for keys in [
        json!({"0.ca.crt": from_windows(&rsa.certificate), "0.ca.key": from_windows(&rsa.key)}),
        pair(&sec1),
        json!({"tls.crt": edwards.certificate, "tls.key": edwards.key, "ca.crt": edwards.certificate}),
    ] {
        let volume = scene
            .inline(&[("class", &scene.supplied(keys).await)])
            .await
            .1
            .publish()
            .await;
        volume.check().unwrap();
        let raw = |what: &str| {
            volume
                .openssl(&format!(
                    "x509 {what} -noout -nameopt dump_all,dump_der,oid"
                ))
                .unwrap()
        };
        assert_eq!(
            raw("-in tls.crt -issuer").strip_prefix("issuer"),
            raw("-in ca.crt -subject").strip_prefix("subject")
        );
        assert!(
            volume
                .openssl("x509 -in tls.crt -noout -text")
                .unwrap()
                .contains("NIST CURVE: P-384")
        );
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_intermediates_chain_is_delivered_and_its_root_is_not_trusted() {
    let scene = Scene::new().await;
    let root = Ca::new("root", 30);
    let middle = Ca::with(&format!("{EC} -subj /CN=middle"), Some(&root));
    let ours = Ca::with(&format!("{EC} -subj /CN=ours"), Some(&middle));
    let out_of_order = [&*root.certificate, &ours.certificate, &middle.certificate].concat();
    let class = scene
        .supplied(json!({"tls.crt": out_of_order, "tls.key": ours.key}))
        .await;
    let volume = scene.claim(&[("class", &class)]).await.1.publish().await;
    assert_eq!(volume.read("ca.crt"), ours.certificate);
    assert_eq!(
        volume.read("tls.crt"),
        [volume.leaf().to_pem(), ours.certificate, middle.certificate].concat()
    );

    let stores = scene
        .claim(&[("class", &class), ("format", "tls-pkcs12")])
        .await
        .1
        .publish()
        .await;
    stores
        .openssl("pkcs12 -in keystore.p12 -passin pass: -nokeys -out tls.crt")
        .unwrap();
    for volume in [volume, stores] {
        fs::write(volume.0.join("root"), &root.certificate).unwrap();
        volume
            .openssl("verify -CAfile root -untrusted tls.crt tls.crt")
            .unwrap();
    }
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_leaf_is_cut_to_fit_its_ca_and_an_expired_ca_is_not_published() {
    let scene = Scene::new().await;
    let (now, ca) = (Timestamp::now(), Ca::new("short", 2));
    let expired = Authority::generate(
        "old",
        KeyType::P256,
        now - SignedDuration::from_hours(9),
        now - SignedDuration::from_hours(1),
    )
    .unwrap();
    let mut keys = pair(&ca);
    (keys["1.ca.crt"], keys["1.ca.key"]) = (
        expired.certificate().to_pem().into(),
        expired.key().to_pem().expose_secret().into(),
    );
    let options = [
        ("class", &*scene.supplied(keys).await),
        (LIFETIME, "10d"),
        ("backend.autotls.cert.restart-buffer", "3d"),
    ];
    let (pod, mount) = scene.claim(&options).await;
    let volume = mount.publish().await;
    assert_eq!(volume.read("ca.crt"), ca.certificate);
    assert!(
        volume.leaf().not_after()
            < Certificate::from_pem(ca.certificate.as_bytes())
                .unwrap()
                .not_after()
    );
    scene
        .sandbox
        .event(&pod, "CaRunningOut", &["cut short", "add a successor"])
        .await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn name_constraints_refuse_a_scope_at_once_and_leave_out_the_pods_own_address() {
    let scene = Scene::new().await;
    let constraints =
        "nameConstraints=critical,permitted;DNS:cluster.local,excluded;IP:0.0.0.0/0.0.0.0";
    let class = scene
        .supplied(pair(&Ca::with(
            &format!("{EC} -subj /CN=bound -addext {constraints}"),
            None,
        )))
        .await;
    let (pod, mount) = scene
        .inline(&[("class", &class), ("scope", "service=web,node")])
        .await;
    mount.try_publish().await.unwrap_err();
    scene
        .sandbox
        .event(
            &pod,
            "NameNotPermitted",
            &["name constraints", &scene.node.name],
        )
        .await;

    let (pod, mount) = scene
        .inline(&[
            ("class", &class),
            ("scope", "service=web,pod"),
            (LIFETIME, "6s"),
        ])
        .await;
    let volume = mount.publish().await;
    scene
        .sandbox
        .pods()
        .patch_status(
            name(&pod),
            json!({"podIP": "192.0.2.9", "podIPs": [{"ip": "192.0.2.9"}]}),
        )
        .await;
    scene
        .sandbox
        .event(&pod, "NameLeftOut", &["192.0.2.9", "name constraints"])
        .await;
    assert_eq!(volume.names(), [scene.sandbox.service_name("web")]);
}
