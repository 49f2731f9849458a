//! CAs, keys, chains and roots in the forms that OpenSSL and people's editors give them.
#![cfg(test)]

use std::{fs, process::Command};

use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_pki::{
    Authority, Certificate, Flaw, chain,
    roots::{LeftOut, Roots},
    stored,
};
use tempfile::TempDir;

const P256: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256";
const CA: &str = "-addext basicConstraints=critical,CA:TRUE";
const SIGNS: &str = "-addext keyUsage=keyCertSign";

struct Files(TempDir);

impl Files {
    /// With a sound CA `root`.
    fn new() -> Self {
        let files = Self(TempDir::new().unwrap());
        files.make("root", &format!("{P256} {CA} {SIGNS}"));
        files
    }

    fn openssl(&self, arguments: &str) -> Vec<u8> {
        let output = Command::new("openssl")
            .args(arguments.split_whitespace())
            .current_dir(&self.0)
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        output.stdout
    }

    /// Writes `<name>.crt` and `<name>.key`, and returns the first.
    fn make(&self, name: &str, arguments: &str) -> String {
        self.openssl(&format!("req -x509 -config /dev/null -nodes -subj /CN={name} -keyout {name}.key -out {name}.crt {arguments}"));
        self.read(&format!("{name}.crt"))
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }
}

fn under(parent: &str) -> String {
    format!("{P256} -CA {parent}.crt -CAkey {parent}.key")
}

#[test]
fn the_true_cause_is_named_for_each_unusable_certificate_or_key() {
    let files = Files::new();
    let (certificate, key) = (files.read("root.crt"), files.read("root.key"));
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(bytes));
    let mut cases = vec![
        (
            "ca.crt",
            files.openssl("x509 -in root.crt -outform DER"),
            "certificate in DER",
        ),
        (
            "ca.crt",
            files.openssl("crl2pkcs7 -nocrl -certfile root.crt"),
            "PKCS#7",
        ),
        (
            "ca.crt",
            files.openssl("crl2pkcs7 -nocrl -certfile root.crt -outform DER"),
            "PKCS#7",
        ),
        (
            "ca.crt",
            files.openssl("pkcs12 -export -in root.crt -inkey root.key -passout pass:x"),
            "PKCS#12",
        ),
        (
            "ca.crt",
            files.openssl("req -new -config /dev/null -key root.key -subj /CN=a"),
            "signing request",
        ),
        ("ca.crt", key.clone().into(), "it is a private key"),
        ("ca.key", certificate.clone().into(), "it is a certificate"),
        (
            "ca.key",
            files.openssl("pkey -in root.key -outform DER"),
            "key in DER",
        ),
        (
            "ca.key",
            files.openssl("pkey -in root.key -aes256 -passout pass:x"),
            "encrypted",
        ),
        (
            "ca.key",
            files.openssl("pkey -in root.key -traditional -aes256 -passout pass:x"),
            "encrypted",
        ),
        (
            "ca.key",
            files.openssl("pkey -in root.key -pubout"),
            "public key",
        ),
        ("ca.key", files.openssl("genrsa 1024"), "RSA of 2048"),
    ];
    for (entry, text) in [("ca.crt", &certificate), ("ca.key", &key)] {
        let body: String = text.lines().filter(|line| !line.starts_with('-')).collect();
        cases.extend([
            (
                entry,
                utf16(&format!("\u{feff}{text}"), u16::to_le_bytes),
                "UTF-16",
            ),
            (entry, utf16(text, u16::to_be_bytes), "UTF-16"),
            (entry, text.replace('\n', r"\n").into(), "real line breaks"),
            (entry, BASE64_STANDARD.encode(text).into(), "base64 twice"),
            (entry, body.into(), "no BEGIN and END"),
            (entry, text.as_bytes()[..100].into(), "cut off"),
            (entry, text.replacen("\nM", "\n!", 1).into(), "damaged"),
            (entry, b"\n".into(), "empty"),
        ]);
    }
    for (entry, bytes, cause) in cases {
        let mut data = stored::Data::from([
            ("ca.crt".into(), certificate.clone().into()),
            ("ca.key".into(), key.clone().into()),
        ]);
        data.insert(entry.into(), bytes);
        let message = stored::read(&data).unwrap_err().explain(&data);
        assert!(
            message.starts_with(&format!("its key {entry} ")) && message.contains(cause),
            "{cause}: {message}"
        );
    }
}

#[test]
fn each_flaw_of_a_ca_is_found() {
    let files = Files::new();
    files.make("shallow", &format!("{P256} {CA},pathlen:0 {SIGNS}"));
    files.make("weak", &format!("-newkey rsa:1024 {CA} {SIGNS}"));
    let no_identifiers = "-addext subjectKeyIdentifier=none -addext authorityKeyIdentifier=none";
    for (arguments, flaws) in [
        (format!("{P256} {CA} {SIGNS}"), &[][..]),
        (format!("{} {CA} {SIGNS}", under("root")), &[]),
        (format!("{P256} {SIGNS}"), &[Flaw::NoBasicConstraints]),
        (
            format!("{P256} -addext basicConstraints=CA:TRUE {SIGNS}"),
            &[Flaw::BasicConstraintsNotCritical],
        ),
        (
            format!("{P256} {CA} {SIGNS} {no_identifiers}"),
            &[Flaw::NoKeyIdentifier],
        ),
        (
            format!("{} {CA} {SIGNS} {no_identifiers}", under("root")),
            &[Flaw::NoKeyIdentifier, Flaw::NoAuthorityIdentifier],
        ),
        (format!("{P256} {CA}"), &[Flaw::NoKeyUsage]),
        (
            format!("{P256} {CA} {SIGNS} -set_serial -5"),
            &[Flaw::NegativeSerial],
        ),
        (
            format!("{P256} {CA} -addext keyUsage=digitalSignature"),
            &[Flaw::CannotSign],
        ),
        (
            format!("{P256} {CA} {SIGNS} -addext extendedKeyUsage=serverAuth"),
            &[Flaw::LimitedPurpose],
        ),
        (
            format!("{P256} {CA} {SIGNS} -addext 1.2.3.4=critical,ASN1:NULL"),
            &[Flaw::UnknownCriticalExtension],
        ),
        (
            format!("{} {CA} {SIGNS}", under("shallow")),
            &[Flaw::TooDeep],
        ),
        (
            format!("{} {CA} {SIGNS} -sha1", under("root")),
            &[Flaw::WeakSignature],
        ),
        (format!("{} {CA} {SIGNS}", under("weak")), &[Flaw::WeakKey]),
        (format!("-newkey ed25519 {CA} {SIGNS}"), &[Flaw::RareKey]),
    ] {
        let own = files.make("ca", &arguments);
        let all = own
            + &["root.crt", "shallow.crt", "weak.crt"]
                .map(|name| files.read(name))
                .concat();
        let authority =
            Authority::from_pem(all.as_bytes(), files.read("ca.key").as_bytes()).unwrap();
        assert_eq!(authority.flaws(), flaws, "{arguments}");
    }
}

#[test]
fn a_chain_is_ordered_from_any_order_and_by_key_where_names_are_the_same() {
    let files = Files::new();
    let namesake = files.make("middle", &format!("{} {CA} {SIGNS}", under("root")));
    let middle = files.make("middle", &format!("{} {CA} {SIGNS}", under("root")));
    let leaf = files.make(
        "leaf",
        &format!("{} -addext basicConstraints=CA:FALSE", under("middle")),
    );
    let ordered = [leaf, middle, files.read("root.crt"), namesake]
        .map(|pem| Certificate::from_pem(pem.as_bytes()).unwrap());
    for order in [[0, 1, 2, 3], [3, 2, 1, 0], [3, 1, 0, 2], [2, 0, 3, 1]] {
        let shuffled = order.map(|position| ordered[position].clone());
        assert_eq!(chain::in_order(&shuffled), ordered.each_ref());
    }
}

#[test]
fn of_a_ca_that_was_issued_twice_the_path_takes_what_lasts_longer() {
    let files = Files::new();
    let read = |pem: &[u8]| Certificate::from_pem(pem).unwrap();
    let issue = |name: &str, more: &str| {
        let request = format!("req -x509 -config /dev/null -subj /CN={name} -key {name}.key");
        read(&files.openssl(&format!("{request} {CA} {SIGNS} {more}")))
    };
    let ending = files.make("middle", &format!("{} {CA} {SIGNS} -days 1", under("root")));
    let leaf = files.make("leaf", &format!("{} -days 30", under("middle")));
    let (leaf, ending) = (read(leaf.as_bytes()), read(ending.as_bytes()));
    let middle = issue("middle", "-CA root.crt -CAkey root.key -days 9");
    let (old_root, root) = (issue("root", "-days 2"), issue("root", "-days 20"));
    let all = [&ending, &middle, &old_root, &root];
    for order in [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1], [1, 3, 0, 2]] {
        let all = order.map(|position| all[position]);
        assert_eq!(chain::path(&leaf, all), [&leaf, &middle, &root]);
        let to = |anchor| chain::path_to(anchor, &leaf, all);
        assert_eq!(to(&old_root).unwrap(), [&leaf, &middle, &old_root]);
        assert_eq!(to(&middle).unwrap(), [&leaf, &middle]);
        assert_eq!(chain::path_to(&leaf, &middle, all), None);
    }
    assert_eq!(chain::path_to(&old_root, &root, []).unwrap(), [&old_root]);
    // Both outlast it, so the order decides.
    assert_eq!(
        chain::path(&ending, [&old_root, &root]),
        [&ending, &old_root]
    );
}

#[test]
fn a_curve_that_is_spelled_out_is_named_as_the_cause() {
    let files = Files::new();
    let spelled = format!("{P256} -pkeyopt ec_param_enc:explicit {CA} {SIGNS}");
    let certificate = files.make("spelled", &spelled);
    let named = files.openssl("ec -in spelled.key -param_enc named_curve");
    for key in [files.read("spelled.key").into_bytes(), named] {
        let data = stored::Data::from([
            ("ca.crt".into(), certificate.clone().into()),
            ("ca.key".into(), key),
        ]);
        let message = stored::read(&data).unwrap_err().explain(&data);
        assert!(message.contains("named_curve"), "{message}");
    }
}

#[test]
fn a_root_is_read_or_named_and_never_lost() {
    let files = Files::new();
    let (root, other) = (files.read("root.crt"), files.make("other", P256));
    let marked =
        |settings: &str| files.openssl(&format!("x509 -in other.crt -trustout {settings}"));
    let der = |name: &str| files.openssl(&format!("x509 -in {name}.crt -outform DER"));
    let after_root = |more: &[u8]| [root.as_bytes(), more].concat();
    let unended = other.split("-----END").next().unwrap();
    let distrusted = Some(LeftOut::Distrusted("CN=other".into()));
    for (number, (bundle, trusted, left_out)) in [
        (
            after_root(&marked("-addtrust serverAuth -setalias other")),
            2,
            None,
        ),
        (after_root(&marked("-addreject emailProtection")), 2, None),
        (
            after_root(&marked("-addreject serverAuth -addreject clientAuth")),
            1,
            distrusted.clone(),
        ),
        (
            after_root(&marked("-addtrust emailProtection")),
            1,
            distrusted.clone(),
        ),
        (marked("-addreject anyExtendedKeyUsage"), 0, distrusted),
        (after_root(unended.as_bytes()), 2, None),
        (after_root(&other.as_bytes()[..other.len() - 10]), 2, None),
        ([unended, &root].concat().into(), 2, None),
        (
            format!("\u{feff}# Ours\n{root}\n# Theirs\n{other}")
                .replace('\n', "\r\n")
                .into(),
            2,
            None,
        ),
        (
            after_root(&other.as_bytes()[..200]),
            1,
            Some(LeftOut::CutOff),
        ),
        (
            after_root(&other.as_bytes()[..15]),
            1,
            Some(LeftOut::CutOff),
        ),
        (
            after_root(&other.as_bytes()[30..]),
            1,
            Some(LeftOut::CutOff),
        ),
        (
            after_root(&files.openssl("crl2pkcs7 -nocrl -certfile other.crt")),
            1,
            Some(LeftOut::Pkcs7),
        ),
        ([der("root"), der("other"), b"\n".into()].concat(), 2, None),
        (
            [&der("root"), &der("other")[..50]].concat(),
            1,
            Some(LeftOut::CutOff),
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let roots = Roots::read(&bundle).unwrap_or_else(|error| panic!("case {number}: {error}"));
        assert_eq!(
            (roots.trusted.len(), roots.left_out),
            (trusted, Vec::from_iter(left_out)),
            "case {number}"
        );
    }
}
