//! OpenSSL is the judge of what we write, and the source of CAs as people supply them.
#![cfg(test)]

use std::{fs, process::Command};

use jiff::{SignedDuration, Timestamp};
use keyrail_pki::{Authority, Certificate, Error, KeyType, Leaf, PrivateKey, PublicKey, Usage};
use keyrail_volume::address::Address;
use tempfile::TempDir;

fn openssl(dir: &TempDir, args: &str) -> String {
    let output = Command::new("openssl")
        .args(args.split(' '))
        .current_dir(dir)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "openssl {args}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

fn sign(
    authority: &Authority,
    key_type: KeyType,
    addresses: &[Address],
) -> Result<Certificate, Error> {
    authority.sign(&Leaf {
        public_key: &PrivateKey::generate(key_type).unwrap().public_key(),
        common_name: "leaf",
        domain_components: &["a".into(), "b".into()],
        addresses,
        usage: Usage::Both,
        now: Timestamp::now(),
        not_after: Timestamp::now() + SignedDuration::from_hours(24 * 365 * 50),
    })
}

fn generated() -> Authority {
    Authority::generate(
        "ca",
        KeyType::Rsa2048,
        Timestamp::now(),
        Timestamp::now() + SignedDuration::from_hours(1),
    )
    .unwrap()
}

#[test]
fn a_leaf_of_a_generated_ca_passes_strict_verification() {
    let (dir, authority) = (TempDir::new().unwrap(), generated());
    let addresses = [
        Address::Dns("a.test".into()),
        Address::Ip("fd00::1".parse().unwrap()),
    ];
    fs::write(dir.path().join("ca.crt"), authority.certificate().to_pem()).unwrap();
    for (key_type, usage) in [
        (KeyType::Rsa2048, "Digital Signature, Key Encipherment\n"),
        (KeyType::P256, "Digital Signature\n"),
    ] {
        fs::write(
            dir.path().join("tls.crt"),
            sign(&authority, key_type, &addresses).unwrap().to_pem(),
        )
        .unwrap();
        for purpose in ["sslserver", "sslclient"] {
            openssl(
                &dir,
                &format!(
                    "verify -x509_strict -purpose {purpose} -verify_hostname a.test -verify_ip fd00::1 -CAfile ca.crt tls.crt"
                ),
            );
        }
        let text = openssl(&dir, "x509 -in tls.crt -noout -text -nameopt oneline");
        assert!(
            text.contains("Subject: CN = leaf, DC = a, DC = b\n") && text.contains(usage),
            "{text}"
        );
    }
}

#[test]
fn supplied_cas_sign_whatever_their_key_subject_or_line_ends() {
    for (make_key, extensions) in [
        ("genrsa -traditional -out ca.key 2048", ""),
        (
            "genrsa -out ca.key 2048",
            " -addext subjectKeyIdentifier=none -addext authorityKeyIdentifier=none",
        ),
        // An empty authority key identifier, as some secret-operator releases wrote it.
        (
            "genrsa -out ca.key 2048",
            " -addext authorityKeyIdentifier=DER:3000",
        ),
        ("ecparam -name prime256v1 -genkey -out ca.key", ""),
        ("ecparam -name secp384r1 -genkey -out ca.key", ""),
        ("ecparam -name secp521r1 -genkey -out ca.key", ""),
        ("genpkey -algorithm ed25519 -out ca.key", ""),
    ] {
        let dir = TempDir::new().unwrap();
        openssl(&dir, make_key);
        openssl(
            &dir,
            &format!(
                "req -x509 -key ca.key -subj /DC=com/DC=corp/OU=a/OU=b/CN=ca -out ca.crt{extensions}"
            ),
        );
        let as_saved = |file| {
            let text = fs::read_to_string(dir.path().join(file)).unwrap();
            format!("\u{feff}Bag Attributes\n{text}\n# ours\n")
                .replace('\n', "\r\n")
                .into_bytes()
        };
        let certificate = Certificate::from_pem(&as_saved("ca.crt")).unwrap();
        let authority = Authority::new(
            certificate,
            PrivateKey::from_pem(&as_saved("ca.key")).unwrap(),
        )
        .unwrap();
        fs::write(
            dir.path().join("tls.crt"),
            sign(&authority, KeyType::P256, &[]).unwrap().to_pem(),
        )
        .unwrap();
        assert_eq!(
            openssl(&dir, "verify -CAfile ca.crt tls.crt"),
            "tls.crt: OK\n",
            "{make_key}{extensions}"
        );
    }
}

#[test]
fn weak_public_keys_and_names_that_are_not_ascii_are_refused() {
    let dir = TempDir::new().unwrap();
    openssl(&dir, "genrsa -out weak.key 1024");
    assert_eq!(
        PublicKey::try_from(openssl(&dir, "pkey -in weak.key -pubout")),
        Err(Error::PublicKey)
    );
    assert_eq!(
        sign(&generated(), KeyType::P256, &[Address::Dns("é".into())]),
        Err(Error::NotAscii("é".into()))
    );
}

#[test]
fn a_public_key_keeps_its_type_through_a_message() {
    for key_type in [KeyType::Rsa2048, KeyType::Rsa3072, KeyType::P256] {
        let key = PrivateKey::generate(key_type).unwrap().public_key();
        assert_eq!(
            PublicKey::try_from(String::from(key.clone())).as_ref(),
            Ok(&key)
        );
        assert_eq!(key.key_type(), Some(key_type));
    }
}
