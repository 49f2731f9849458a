//! A certManager class, and the Certificate that it makes of a volume. These are pure rules.

use std::time::Duration;

use keyrail_api::secret_class::{self as api, CertManagerIssuer};
use keyrail_kube::Key;
use keyrail_pki::KeyType;
use keyrail_volume::{
    ObjectName, PodId,
    address::Address,
    duration::{DAY, HOUR, Spelled},
    keys,
    options::{BadOption, Format, Options},
};
use serde_json::{Value, json};

use super::objects::{Holder, MANAGED, REQUEST};
use crate::{
    backend::fields::{self, BadClass},
    digest::digest,
};

const OWN_GROUP: &str = "cert-manager.io";
const OWN_KINDS: [&str; 2] = ["Issuer", "ClusterIssuer"];
/// cert-manager takes nothing under an hour, and Go's durations end at 292 years.
const LIFETIMES: std::ops::RangeInclusive<Duration> = HOUR..=DAY.saturating_mul(36500);
const LIFETIME_FIX: &str = "cert-manager takes lifetimes from 1h to 36500d";
const DEFAULT_RETENTION: Duration = HOUR;
const LONGEST_COMMON_NAME: usize = 64;
/// The common name when no host name fits. It is never the Pod's name, which a tenant could choose
/// to look like someone else's.
const NEUTRAL_NAME: &str = "generated-certificate-for-pod";

#[derive(Debug)]
pub struct Settings {
    issuer: CertManagerIssuer,
    lifetime: Duration,
    key_type: KeyType,
    retention: Duration,
}

impl Settings {
    pub fn parse(spec: &api::CertManager) -> Result<Self, BadClass> {
        let lifetime = fields::duration(
            "defaultCertificateLifetime",
            &spec.default_certificate_lifetime,
        )?;
        if !LIFETIMES.contains(&lifetime) {
            return Err(BadClass::field(
                "defaultCertificateLifetime",
                Spelled(lifetime),
                LIFETIME_FIX,
            ));
        }
        let retention = spec.unused_certificate_retention.as_ref();
        let retention = retention
            .map(|text| fields::duration("unusedCertificateRetention", text))
            .transpose()?;
        Ok(Self {
            issuer: issuer(&spec.issuer)?,
            lifetime,
            key_type: fields::key_type(spec.key_generation),
            retention: retention.unwrap_or(DEFAULT_RETENTION),
        })
    }
}

fn issuer(
    CertManagerIssuer { kind, name, group }: &CertManagerIssuer,
) -> Result<CertManagerIssuer, BadClass> {
    let group = group.as_deref().filter(|group| !group.trim().is_empty());
    let group = group
        .map(|group| fields::name("issuer.group", group).map(|it| it.to_string()))
        .transpose()?;
    let known = match group.as_deref() {
        None | Some(OWN_GROUP) => OWN_KINDS
            .into_iter()
            .find(|own| own.eq_ignore_ascii_case(kind.trim())),
        Some(_) => Some(kind.trim()).filter(|kind| !kind.is_empty()),
    };
    let fix =
        "write Issuer or ClusterIssuer, or an outside issuer's kind together with issuer.group";
    let kind = known
        .ok_or_else(|| BadClass::field("issuer.kind", kind, fix))?
        .to_owned();
    Ok(CertManagerIssuer {
        kind,
        name: fields::name("issuer.name", name)?.to_string(),
        group,
    })
}

#[derive(Clone)]
pub struct Request<'a> {
    /// The namespace and name of both the Certificate and its Secret.
    pub key: Key,
    pub holder: Holder,
    pub names: &'a [Address],
    pub key_type: KeyType,
    issuer: &'a CertManagerIssuer,
    lifetime: Duration,
    /// The common name that says who the workload is. It takes the place of any other.
    subject: Option<&'a str>,
    has_common_name: bool,
}

impl<'a> Request<'a> {
    pub fn new(
        class: &'a Settings,
        pod: &PodId,
        volume: &ObjectName,
        options: &Options,
        names: &'a [Address],
    ) -> Result<Self, BadOption> {
        if options.output.format == Some(Format::Kerberos) {
            return Err(BadOption::value(
                keys::FORMAT,
                "kerberos",
                "a certManager class gives tls-pem or tls-pkcs12",
            ));
        }
        let lifetime = options.cert_manager_lifetime.unwrap_or(class.lifetime);
        if !LIFETIMES.contains(&lifetime) {
            return Err(BadOption::value(
                keys::CERT_MANAGER_LIFETIME,
                Spelled(lifetime),
                LIFETIME_FIX,
            ));
        }
        let (class_name, retention) = (options.class.clone(), class.retention);
        Ok(Self {
            key: Key::new(&pod.namespace, object_name(&pod.name, volume)),
            holder: Holder {
                pod: pod.name.clone(),
                volume: volume.clone(),
                class: class_name,
                retention,
            },
            names,
            key_type: class.key_type,
            issuer: &class.issuer,
            lifetime,
            subject: None,
            has_common_name: false,
        })
    }

    pub fn with_subject(self, subject: Option<&'a str>) -> Self {
        Self { subject, ..self }
    }

    pub fn with_common_name(&self) -> Self {
        Self {
            has_common_name: true,
            ..self.clone()
        }
    }

    /// Such as "ClusterIssuer corporate".
    pub fn issuer(&self) -> String {
        format!("{} {}", self.issuer.kind, self.issuer.name)
    }

    pub fn digest(&self) -> String {
        digest([self.spec().to_string()])
    }

    pub fn manifest(&self) -> Value {
        let mut metadata = self.marks();
        (metadata["name"], metadata["annotations"][REQUEST]) =
            (self.key.name.as_str().into(), self.digest().into());
        json!({"apiVersion": "cert-manager.io/v1", "kind": "Certificate", "metadata": metadata, "spec": self.spec()})
    }

    fn marks(&self) -> Value {
        json!({"labels": {MANAGED: "true"}, "annotations": self.holder.annotations()})
    }

    fn spec(&self) -> Value {
        let (algorithm, size) = match self.key_type {
            KeyType::Rsa2048 => ("RSA", 2048),
            KeyType::Rsa3072 => ("RSA", 3072),
            KeyType::Rsa4096 => ("RSA", 4096),
            KeyType::P256 => ("ECDSA", 256),
            KeyType::P384 => ("ECDSA", 384),
        };
        let mut spec = json!({
            "secretName": self.key.name,
            "secretTemplate": self.marks(),
            "duration": format!("{}s", self.lifetime.as_secs()),
            "issuerRef": self.issuer,
            // Before 1.18 the default is to keep the key, and to stall when the class asks for
            // another type.
            "privateKey": {"algorithm": algorithm, "size": size, "rotationPolicy": "Always"},
        });
        for name in self.names {
            let list = &mut spec[match name {
                Address::Dns(_) => "dnsNames",
                Address::Ip(_) => "ipAddresses",
                Address::Uri(_) => "uris",
            }];
            *list = list
                .as_array()
                .into_iter()
                .flatten()
                .cloned()
                .chain([name.to_string().into()])
                .collect();
        }
        if let Some(subject) = self.subject {
            spec["commonName"] = subject.into();
        } else if self.has_common_name {
            let mut hosts = self
                .names
                .iter()
                .filter(|name| matches!(name, Address::Dns(_)))
                .map(Address::to_string);
            // A scope or listener can have any text, and one with a `:` could pass for a subject.
            spec["commonName"] = hosts
                .find(|it| it.len() <= LONGEST_COMMON_NAME && !it.contains(':'))
                .unwrap_or(NEUTRAL_NAME.into())
                .into();
        } else if self.names.is_empty() {
            // cert-manager refuses a Certificate that names nothing.
            spec["commonName"] = "generated certificate for pod".into();
        }
        spec
    }
}

/// The name of the volume's claim, as secret-operator has it. Only an inline volume can make that
/// too long.
fn object_name(pod: &ObjectName, volume: &ObjectName) -> String {
    let name = format!("{pod}-{volume}");
    match name.get(..200).filter(|_| name.len() > 253) {
        Some(start) => format!("{}-{}", start.trim_end_matches('.'), digest([&name])),
        None => name,
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn class(spec: Value) -> Result<Settings, BadClass> {
        Settings::parse(&serde_json::from_value(spec).unwrap())
    }

    pub fn request<'a>(class: &'a Settings, pod: &str, names: &'a [Address]) -> Request<'a> {
        let pod =
            serde_json::from_value(json!({"namespace": "ns", "name": pod, "uid": "u"})).unwrap();
        let options = Options::parse(&[(keys::CLASS, "c")].into_iter().collect()).unwrap();
        Request::new(class, &pod, &"tls".parse().unwrap(), &options, names).unwrap()
    }

    #[test]
    fn a_certificate_has_the_fields_of_cert_managers_schema() {
        let issuer =
            json!({"kind": "AWSPCAIssuer", "name": "pca", "group": "awspca.cert-manager.io"});
        let class = class(json!({"issuer": issuer})).unwrap();
        let names = [
            Address::Dns("a".into()),
            Address::Ip([192, 0, 2, 1].into()),
            Address::Dns("b".into()),
        ];
        let annotations = json!({
            "keyrail.dev/pod": "web-0", "keyrail.dev/volume": "tls", "keyrail.dev/class": "c",
            "keyrail.dev/unused-retention": "1h",
        });
        let expected = json!({
            "secretName": "web-0-tls",
            "secretTemplate": {"labels": {"keyrail.dev/volume-certificate": "true"}, "annotations": annotations},
            "duration": "86400s",
            "issuerRef": issuer,
            "privateKey": {"algorithm": "RSA", "size": 2048, "rotationPolicy": "Always"},
            "dnsNames": ["a", "b"],
            "ipAddresses": ["192.0.2.1"],
        });
        assert_eq!(
            request(&class, "web-0", &names).manifest()["spec"],
            expected
        );
        assert!(request(&class, "web-0", &[]).manifest()["spec"]["commonName"].is_string());
    }

    #[test]
    fn the_common_name_is_the_first_host_name_that_fits() {
        let class = class(json!({"issuer": {"kind": "Issuer", "name": "vault"}})).unwrap();
        let (ip, long) = (
            Address::Ip([192, 0, 2, 1].into()),
            Address::Dns("a.".repeat(32) + "b"),
        );
        for (names, common) in [
            (
                vec![
                    ip.clone(),
                    long.clone(),
                    Address::Dns("web".into()),
                    Address::Dns("db".into()),
                ],
                "web",
            ),
            (vec![ip, long], NEUTRAL_NAME),
            (vec![], NEUTRAL_NAME),
            (vec![Address::Dns("bank:admin".into())], NEUTRAL_NAME),
        ] {
            assert_eq!(
                request(&class, "admin", &names)
                    .with_common_name()
                    .manifest()["spec"]["commonName"],
                common
            );
        }
    }

    #[test]
    fn a_subject_is_the_common_name_whatever_the_issuer_misses() {
        let class = class(json!({"issuer": {"kind": "Issuer", "name": "vault"}})).unwrap();
        let names = [Address::Dns("web".into())];
        let request = request(&class, "web-0", &names).with_subject(Some("ns:web"));
        assert_eq!(request.manifest()["spec"]["commonName"], "ns:web");
        assert_eq!(request.digest(), request.with_common_name().digest());
    }

    #[test]
    fn long_pod_names_give_valid_names_that_differ() {
        let class = class(json!({"issuer": {"kind": "issuer", "name": "ca"}})).unwrap();
        let [one, other] =
            ["1", "2"].map(|end| request(&class, &("a.".repeat(126) + end), &[]).key.name);
        assert!(one != other && one.parse::<ObjectName>().is_ok() && !one.contains(".-"));
    }

    #[test]
    fn a_fault_names_its_field() {
        for (spec, field) in [
            (
                json!({"issuer": {"kind": "AWSPCAIssuer", "name": "a"}}),
                "issuer.kind",
            ),
            (
                json!({"issuer": {"kind": "Issuer", "name": "a b"}}),
                "issuer.name",
            ),
            (
                json!({"issuer": {"kind": "X", "name": "a", "group": "example.com/v1"}}),
                "issuer.group",
            ),
            (
                json!({"issuer": {"kind": "Issuer", "name": "a"}, "defaultCertificateLifetime": "59m"}),
                "defaultCert",
            ),
        ] {
            assert!(
                class(spec.clone())
                    .unwrap_err()
                    .to_string()
                    .starts_with(field),
                "{spec}"
            );
        }
    }
}
