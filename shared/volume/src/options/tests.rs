use super::*;
use crate::{FileRole, duration::DAY, file_name::FileName, lifetime::Cap};

fn parse(entries: &[(&str, &str)]) -> Result<Options, BadOptions> {
    Options::parse(
        &[(keys::CLASS, "tls")]
            .iter()
            .chain(entries)
            .copied()
            .collect(),
    )
}

fn names(options: &Options) -> Vec<String> {
    options
        .output
        .file_names(Format::TlsPem)
        .iter()
        .map(ToString::to_string)
        .collect()
}

#[test]
fn a_class_is_all_that_is_needed() {
    let options = parse(&[]).unwrap();
    assert_eq!(names(&options), ["ca.crt", "tls.crt", "tls.key"]);
    assert_eq!(
        (options.scopes.len(), options.output.format, options.renewal),
        (0, None, None)
    );
    assert!(!options.domain_components);
}

#[test]
fn values_are_read_as_meant() {
    let options = parse(&[
        (keys::CLASS, "TLS "),
        (keys::FORMAT, "TLS-PEM\r\n"),
        (keys::LIFETIME, "24H"),
        (keys::DOMAIN_COMPONENTS, "True"),
        (keys::RENEWAL, " In-Place"),
    ])
    .unwrap();
    assert_eq!(options.class.as_str(), "tls");
    assert_eq!(options.output.format, Some(Format::TlsPem));
    assert_eq!(options.lifetime.lifetime, Some(DAY));
    assert!(options.domain_components);
    assert_eq!(options.renewal, Some(RenewalMode::InPlace));
}

#[test]
fn public_parts_are_the_trust_bundle_alone() {
    let options = parse(&[(keys::PARTS, "public"), (keys::CA_NAME, "tls.crt")]).unwrap();
    assert_eq!(names(&options), ["tls.crt"]);
}

#[test]
fn a_renamed_file_keeps_its_role() {
    let output = parse(&[(keys::CERT_NAME, "ca.crt"), (keys::CA_NAME, "tls.crt")])
        .unwrap()
        .output;
    for (format, role, name) in [
        (Format::TlsPem, FileRole::Public, Some("tls.crt")),
        (Format::TlsPem, FileRole::Certificate, Some("ca.crt")),
        (Format::TlsPem, FileRole::Key, Some("tls.key")),
        (Format::TlsPkcs12, FileRole::Certificate, None),
        (Format::TlsPkcs12, FileRole::Key, Some("keystore.p12")),
        (Format::Kerberos, FileRole::Public, Some("krb5.conf")),
    ] {
        assert_eq!(
            output.file_name(format, role),
            name.map(FileName::known),
            "{role:?} of {format:?}"
        );
    }
}

#[test]
fn a_fault_names_the_option_the_value_and_the_fix() {
    for (key, value, fix) in [
        (keys::CLASS, "a/b", "lower-case letters"),
        (keys::SCOPE, "cluster", "service=<name>"),
        (keys::FORMAT, "pkcs12", "tls-pkcs12"),
        (keys::PARTS, "private", "public-private"),
        (keys::LIFETIME, "1 week", "such as `1d`"),
        (keys::RESTART_BUFFER, "6", "such as `1d`"),
        (keys::JITTER, "1", "such as `0.2`"),
        (keys::JITTER, "NaN", "such as `0.2`"),
        (keys::KEY_NAME, "../tls.key", "inside the volume"),
        (keys::CERT_NAME, "tls.key", "a name of its own"),
        (keys::CA_NAME, "tls.key/ca", "a name of its own"),
        (keys::DOMAIN_COMPONENTS, "yes", "true, false"),
        (keys::RENEWAL, "never", "auto, in-place, restart"),
    ] {
        let message = parse(&[(key, value)]).unwrap_err().to_string();
        assert!(
            [key, value, fix].iter().all(|part| message.contains(part)),
            "{message}"
        );
    }
}

#[test]
fn all_faults_are_reported_together() {
    let raw = [(keys::SCOPE, "x"), (keys::LIFETIME, "x")]
        .into_iter()
        .collect();
    let BadOptions(faults) = Options::parse(&raw).unwrap_err();
    assert_eq!((faults.len(), &faults[0]), (3, &BadOption::NoClass));
}

#[test]
fn a_password_is_never_printed_even_under_a_misspelt_key() {
    let raw: RawOptions = [(
        "secrets.stackable.tech/format.compatibility.tls-pkcs12.pasword",
        "hunter2",
    )]
    .into_iter()
    .collect();
    let warnings: Vec<_> = raw.misspellings().collect();
    assert_eq!(warnings.len(), 1);
    assert!(!format!("{raw:?} {warnings:?} {:?}", Options::parse(&raw)).contains("hunter2"));
}

fn with(key: &str, value: &str) -> Result<Options, BadOptions> {
    Options::parse(&[(keys::CLASS, "tls"), (key, value)].into_iter().collect())
}

#[test]
fn our_own_options_are_read_as_meant() {
    let access = |key, value| with(key, value).unwrap().output.key_access;
    for typed in ["0640", "640", " 0o640\r\n"] {
        assert_eq!(access(keys::KEY_MODE, typed).mode, Some(0o640));
    }
    assert_eq!(
        access(keys::KEY_OWNER, "26 : 27"),
        KeyAccess {
            mode: None,
            user: Some(26),
            group: Some(27)
        }
    );
    assert_eq!(
        with(keys::DNS_NAMES, "A.Example., *.b.example,")
            .unwrap()
            .dns_names,
        ["a.example", "*.b.example"]
    );
    assert_eq!(
        with(keys::KERBEROS_SERVICES, "HTTP, kafka")
            .unwrap()
            .kerberos_services,
        ["HTTP", "kafka"]
    );
    let from_secret = PasswordSource::Secret {
        name: "stores".parse().unwrap(),
        key: "password".into(),
    };
    assert_eq!(
        with(keys::PASSWORD_SECRET, " Stores")
            .unwrap()
            .output
            .password,
        from_secret
    );
    assert_eq!(
        with(keys::PASSWORD, " as typed ").unwrap().output.password,
        PasswordSource::Typed(Password(" as typed ".into()))
    );
}

#[test]
fn our_own_options_refuse_what_is_ambiguous_or_unsafe() {
    for (key, value) in [
        (keys::KEY_MODE, "389"),
        (keys::KEY_MODE, "4755"),
        (keys::KEY_MODE, "rw"),
        (keys::KEY_OWNER, "postgres"),
        (keys::KEY_OWNER, "-1"),
        (keys::DNS_NAMES, "a b"),
        (keys::DNS_NAMES, "a.*.example"),
        (keys::KERBEROS_SERVICES, "kadmin/admin"),
        (keys::KERBEROS_SERVICES, "-x"),
        (keys::PASSWORD_SECRET, "other/stores/password"),
    ] {
        assert!(
            with(key, value)
                .unwrap_err()
                .to_string()
                .starts_with(&format!("option {key} is {value:?}"))
        );
    }
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(9), ..proptest::test_runner::Config::with_cases(3000) })]

    #[test]
    fn any_value_of_any_option_is_read_or_refused_by_name(
        key in proptest::sample::select(keys::KNOWN.to_vec()),
        value in r"(\PC{0,3}|[0-9]{1,21}|node|pod|service|[=,.:/* dhmsM-]|\r\n){0,7}",
    ) {
        match with(key, &value) {
            Ok(options) => {
                let cap = Cap { longest: DAY, set_by: String::new() };
                proptest::prop_assert!(options.lifetime.grant(&cap, 0.5).ok().is_none_or(|it| it.restart_after <= it.valid_for));
            }
            Err(faults) => proptest::prop_assert!(faults.to_string().contains(key)),
        }
    }
}
