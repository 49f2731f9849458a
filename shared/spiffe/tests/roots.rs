//! Bundles with roots in the forms that OpenSSL gives them.
#![cfg(test)]

use std::{process::Command, time::Duration};

use keyrail_pki::roots::LeftOut;
use keyrail_spiffe::{Bundle, Skipped};

fn root(name: &str, arguments: &str) -> String {
    let request = "openssl req -x509 -config /dev/null -nodes -keyout /dev/null -newkey ed25519";
    let script = format!("{request} -subj /CN={name} {arguments}");
    let output = Command::new("sh").args(["-c", &script]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_root_that_is_not_to_be_trusted_is_named_and_the_others_stay() {
    let good = root("good", "");
    let subject = || "CN=odd".to_owned();
    for (odd, expected) in [
        (
            root("odd", "| openssl x509 -addreject serverAuth"),
            LeftOut::Distrusted(subject()),
        ),
        (
            root("odd", "-set_serial -5"),
            LeftOut::NegativeSerial(subject()),
        ),
        (good[..100].to_owned(), LeftOut::CutOff),
    ] {
        let parsed = Bundle::parse(format!("{good}{odd}").as_bytes()).unwrap();
        assert_eq!(parsed.bundle.x509_authorities.len(), 1);
        assert_eq!(parsed.skipped, [Skipped::Root(expected)]);
    }
}

#[test]
fn an_ed25519_root_is_published_with_its_type_and_can_name_its_domain() {
    let pem = root("ca", "-addext subjectAltName=URI:spiffe://a.example");
    let bundle = Bundle::parse(pem.as_bytes()).unwrap().bundle;
    let entry = &bundle.to_spiffe_json(Duration::ZERO)["keys"][0];
    assert_eq!([&entry["kty"], &entry["crv"]], ["OKP", "Ed25519"]);
    assert_eq!(
        bundle.named_domains(),
        ["a.example".parse().unwrap()].into()
    );
}
