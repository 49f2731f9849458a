//! SecretClasses, parsed into what the issuer acts on.

use std::time::Duration;

use keyrail_api::secret_class::{self, Backend, DurationText, KeyGeneration, Reference, RsaLength, SecretClass};
use keyrail_kube::Key;
use keyrail_pki::KeyType;
use keyrail_volume::{ObjectName, duration::Spelled, options::Renewal};

/// A quarter of it is the longest certificate, and X.509 counts in whole seconds.
const SHORTEST_ACTIVE_LIFE: Duration = Duration::from_secs(4);

#[derive(Debug, PartialEq)]
pub struct Class {
    pub name: ObjectName,
    pub renewal: Option<Renewal>,
    pub ca: CaSettings,
    pub longest_certificate: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CaSettings {
    pub secret: Key,
    pub is_generated: bool,
    pub lifetime: Duration,
    pub retirement: Duration,
    pub key_type: KeyType,
}

impl CaSettings {
    /// How long a CA is in the trust bundle.
    pub fn active_life(&self) -> Duration {
        self.lifetime.saturating_sub(self.retirement)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadClass {
    #[error("{field} is {value:?}: {fix}")]
    Field { field: &'static str, value: String, fix: String },
    #[error("this release of Keyrail does not serve {0}")]
    Unsupported(&'static str),
    #[error("it does not fit the schema of this release: apply Keyrail's CRDs again")]
    Unreadable,
}

impl BadClass {
    fn field(field: &'static str, value: impl ToString, fix: impl ToString) -> Self {
        Self::Field { field, value: value.to_string(), fix: fix.to_string() }
    }
}

impl Class {
    pub fn parse(class: SecretClass) -> Result<Self, BadClass> {
        let name = class.metadata.name.and_then(|name| name.parse().ok()).ok_or(BadClass::Unreadable)?;
        let Backend::AutoTls(auto_tls) = class.spec.backend else {
            return Err(BadClass::Unsupported(class.spec.backend.name()));
        };
        if !auto_tls.additional_trust_roots.is_empty() {
            return Err(BadClass::Unsupported("additionalTrustRoots"));
        }
        let longest_certificate = duration("maxCertificateLifetime", &auto_tls.max_certificate_lifetime)?;
        if longest_certificate < Duration::from_secs(1) {
            return Err(BadClass::field(
                "maxCertificateLifetime",
                auto_tls.max_certificate_lifetime,
                "allow at least 1s",
            ));
        }
        Ok(Self { name, renewal: class.spec.renewal, ca: ca_settings(&auto_tls.ca)?, longest_certificate })
    }
}

fn ca_settings(ca: &secret_class::Ca) -> Result<CaSettings, BadClass> {
    const RETIREMENT: &str = "ca.caCertificateRetirementDuration";
    let KeyGeneration::Rsa { length } = ca.key_generation;
    let settings = CaSettings {
        secret: key("ca.secret", &ca.secret)?,
        is_generated: ca.auto_generate,
        lifetime: duration("ca.caCertificateLifetime", &ca.ca_certificate_lifetime)?,
        retirement: duration(RETIREMENT, &ca.ca_certificate_retirement_duration)?,
        key_type: match length {
            RsaLength::Bits2048 => KeyType::Rsa2048,
            RsaLength::Bits3072 => KeyType::Rsa3072,
            RsaLength::Bits4096 => KeyType::Rsa4096,
        },
    };
    if settings.active_life() < SHORTEST_ACTIVE_LIFE {
        let (margin, lifetime) = (Spelled(SHORTEST_ACTIVE_LIFE), Spelled(settings.lifetime));
        let fix = format!("make it at least {margin} shorter than ca.caCertificateLifetime, which is {lifetime}");
        return Err(BadClass::field(RETIREMENT, &ca.ca_certificate_retirement_duration, fix));
    }
    Ok(settings)
}

fn duration(field: &'static str, text: &DurationText) -> Result<Duration, BadClass> {
    text.parse().map_err(|fix| BadClass::field(field, text, fix))
}

fn key(field: &'static str, reference: &Reference) -> Result<Key, BadClass> {
    let name = |text: &String| ObjectName::typed(text).map_err(|fix| BadClass::field(field, text, fix));
    Ok(Key::new(name(&reference.namespace)?, name(&reference.name)?))
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// An autoTls class, with `ca` laid over the least that is needed.
    pub fn parse(ca: Value) -> Result<Class, BadClass> {
        let mut merged = json!({"secret": {"namespace": "ns", "name": "ca"}});
        merged.as_object_mut().unwrap().extend(ca.as_object().unwrap().clone());
        let spec = serde_json::from_value(json!({"backend": {"autoTls": {"ca": merged}}})).unwrap();
        Class::parse(SecretClass::new("tls", spec))
    }

    #[test]
    fn the_defaults_are_secret_operators() {
        let Class { ca, longest_certificate, .. } = parse(json!({})).unwrap();
        let times = [ca.lifetime, ca.retirement, longest_certificate].map(|time| Spelled(time).to_string());
        assert_eq!(times, ["365d", "1h", "15d"]);
        assert_eq!((ca.is_generated, ca.key_type), (false, KeyType::Rsa2048));
    }

    #[test]
    fn a_fault_names_its_field() {
        for (ca, start) in [
            (json!({"caCertificateLifetime": "1y"}), "ca.caCertificateLifetime is \"1y\""),
            (json!({"caCertificateLifetime": "1h"}), "ca.caCertificateRetirementDuration is \"1h\""),
            (json!({"secret": {"namespace": "ns", "name": "a,b=c"}}), "ca.secret is \"a,b=c\""),
        ] {
            assert!(parse(ca.clone()).unwrap_err().to_string().starts_with(start), "{ca}");
        }
    }
}
