//! PKCS#12, judged by a real JVM and OpenSSL 3.

use std::{fs, process::Command};

use keyrail_e2e::{Volume, has_kubelet, openssl::Ca, output};
use serde_json::{Value, json};

use crate::{LIFETIME, Scene};

const PKCS12: (&str, &str) = ("format", "tls-pkcs12");

/// Runs keytool in the volume, as user 1000 where we can be another user.
pub fn keytool(volume: &Volume, arguments: &str, password: &str) -> String {
    // The capability only gets it through the directories above the volume, and allows no write.
    let as_user = "--reuid=1000 --regid=1000 --clear-groups --inh-caps=+dac_read_search --ambient-caps=+dac_read_search";
    let mut command = Command::new("setpriv");
    command
        .current_dir(&volume.0)
        .args(as_user.split(' ').filter(|_| has_kubelet()))
        .args(["keytool", "-J-XX:TieredStopAtLevel=1"]);
    output(
        command
            .args(arguments.split(' '))
            .args(["-storepass", password]),
    )
    .unwrap()
}

/// Each entry's alias and kind, sorted.
pub fn entries(volume: &Volume, store: &str, password: &str) -> Vec<String> {
    let listing = keytool(volume, &format!("-list -keystore {store}"), password);
    let entry = |line: &str| {
        Some(format!(
            "{} {}",
            line.split(',').next()?,
            line.split(", ")
                .find(|it| it.contains("Entry"))?
                .trim_end_matches(',')
        ))
    };
    let mut entries: Vec<_> = listing.lines().filter_map(entry).collect();
    entries.sort();
    entries
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn a_jvm_and_openssl_read_both_stores_with_an_empty_or_a_set_password() {
    let scene = Scene::new().await;
    scene
        .sandbox
        .put_secret(
            "stores",
            Value::Null,
            json!({"password": "from-a-Secret\n"}),
        )
        .await;
    let server = scene.claim(&[PKCS12]).await.1.publish().await;
    let client = scene
        .inline(&[PKCS12, ("keyrail.dev/pkcs12-password-secret", "stores")])
        .await
        .1
        .publish()
        .await;
    for (volume, password) in [(&server, ""), (&client, "from-a-Secret")] {
        assert_eq!(volume.listing(), ["keystore.p12", "truststore.p12"]);
        let open = |store: &str, password: &str| {
            volume.openssl(&format!(
                "pkcs12 -in {store} -passin pass:{password} -nodes"
            ))
        };
        assert!(
            open("keystore.p12", password)
                .unwrap()
                .contains("BEGIN PRIVATE KEY")
        );
        assert!(
            open("truststore.p12", password)
                .unwrap()
                .contains("secret-operator self-signed")
        );
        open("keystore.p12", "wrong").map(drop).unwrap_err();
        assert_eq!(
            entries(volume, "keystore.p12", password),
            ["1 PrivateKeyEntry"]
        );
        assert_eq!(
            entries(volume, "truststore.p12", password),
            ["1 trustedCertEntry"]
        );
    }
    let mut java = Command::new("java");
    java.args(["-XX:TieredStopAtLevel=1", "tests/socket/MutualTls.java"])
        .arg(&server.0)
        .arg("")
        .arg(&client.0)
        .arg("from-a-Secret");
    assert_eq!(output(&mut java).unwrap(), "verified");
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn an_entry_that_the_pod_imports_stays_even_through_a_last_resort_renewal() {
    let scene = Scene::new().await;
    let options = [
        PKCS12,
        ("format.compatibility.tls-pkcs12.password", "changeit"),
        (LIFETIME, "10s"),
    ];
    let (pod, mount) = scene.claim(&options).await;
    let volume = mount.publish().await;
    fs::write(volume.0.join("extra.crt"), Ca::new("extra", 1).certificate).unwrap();
    keytool(
        &volume,
        "-importcert -noprompt -alias extra -file extra.crt -keystore truststore.p12",
        "changeit",
    );
    let keystore = || fs::read(volume.0.join("keystore.p12")).unwrap();
    let before = keystore();
    scene.sandbox.event(&pod, "RestartOverdue", &[]).await;
    keyrail_e2e::until("a new keystore", async || keystore() != before).await;
    assert_eq!(
        entries(&volume, "truststore.p12", "changeit"),
        ["1 trustedCertEntry", "extra trustedCertEntry"]
    );
}
