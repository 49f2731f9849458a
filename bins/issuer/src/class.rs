//! SecretClasses, parsed into what the issuer acts on.

use std::time::Duration;

use keyrail_api::policy::Policy;
use keyrail_api::secret_class::{
    self as api, Curve, DurationText, KeyGeneration, Reference, RsaLength, SecretClass,
};
use keyrail_kube::Key;
use keyrail_pki::KeyType;
use keyrail_volume::{ObjectName, options::Renewal};

use crate::backend::{
    auto_tls::AutoTls, cert_manager::CertManager, kerberos::Kerberos, search::Search,
};

#[derive(Debug)]
pub struct Class {
    pub name: ObjectName,
    pub renewal: Option<Renewal>,
    pub policy: Policy,
    pub backend: Backend,
}

#[derive(Debug)]
pub enum Backend {
    AutoTls(AutoTls),
    Search(Search),
    CertManager(CertManager),
    Kerberos(Box<Kerberos>),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadClass {
    #[error("{field} is {value:?}: {fix}")]
    Field {
        field: &'static str,
        value: String,
        fix: String,
    },
    #[error("it does not fit the schema of this release: apply Keyrail's CRDs again")]
    Unreadable,
}

impl BadClass {
    pub fn field(field: &'static str, value: impl ToString, fix: impl ToString) -> Self {
        Self::Field {
            field,
            value: value.to_string(),
            fix: fix.to_string(),
        }
    }
}

impl Class {
    pub fn parse(SecretClass { metadata, spec, .. }: SecretClass) -> Result<Self, BadClass> {
        let name = metadata
            .name
            .and_then(|name| name.parse().ok())
            .ok_or(BadClass::Unreadable)?;
        let backend = match spec.backend {
            api::Backend::AutoTls(spec) => Backend::AutoTls(AutoTls::parse(
                &spec,
                &metadata.annotations.unwrap_or_default(),
            )?),
            api::Backend::K8sSearch(spec) => Backend::Search(Search::parse(&spec)?),
            api::Backend::CertManager(spec) => Backend::CertManager(CertManager::parse(&spec)?),
            api::Backend::KerberosKeytab(spec) => {
                Backend::Kerberos(Box::new(Kerberos::parse(&spec)?))
            }
        };
        Ok(Self {
            name,
            renewal: spec.renewal,
            policy: Policy::parse(spec.policy.unwrap_or_default())
                .map_err(|bad| BadClass::field(bad.field, bad.value, bad.fix))?,
            backend,
        })
    }

    /// A Pod gets its IP addresses after its mounts. Naming them would cost a second signing, or leave a principal
    /// behind, for every Pod.
    pub fn names_pod_ips(&self) -> bool {
        !matches!(self.backend, Backend::CertManager(_) | Backend::Kerberos(_))
    }

    pub fn auto_tls(&self) -> Option<&AutoTls> {
        if let Backend::AutoTls(settings) = &self.backend {
            Some(settings)
        } else {
            None
        }
    }
}

pub fn duration(field: &'static str, text: &DurationText) -> Result<Duration, BadClass> {
    text.parse()
        .map_err(|fix| BadClass::field(field, text, fix))
}

pub fn name(field: &'static str, text: &str) -> Result<ObjectName, BadClass> {
    ObjectName::typed(text).map_err(|fix| BadClass::field(field, text, fix))
}

pub fn key(field: &'static str, reference: &Reference) -> Result<Key, BadClass> {
    Ok(Key::new(
        name(field, &reference.namespace)?,
        name(field, &reference.name)?,
    ))
}

pub fn key_type(generation: KeyGeneration) -> KeyType {
    match generation {
        KeyGeneration::Rsa {
            length: RsaLength::Bits2048,
        } => KeyType::Rsa2048,
        KeyGeneration::Rsa {
            length: RsaLength::Bits3072,
        } => KeyType::Rsa3072,
        KeyGeneration::Rsa {
            length: RsaLength::Bits4096,
        } => KeyType::Rsa4096,
        KeyGeneration::Ecdsa { curve: Curve::P256 } => KeyType::P256,
        KeyGeneration::Ecdsa { curve: Curve::P384 } => KeyType::P384,
    }
}

#[cfg(test)]
mod tests {
    use keyrail_volume::duration::Spelled;
    use serde_json::{Value, json};

    use super::*;

    /// An autoTls class, with `ca` laid over the least that is needed.
    fn parse(ca: Value) -> Result<Class, BadClass> {
        let mut merged = json!({"secret": {"namespace": "ns", "name": "ca"}});
        merged
            .as_object_mut()
            .unwrap()
            .extend(ca.as_object().unwrap().clone());
        let spec = serde_json::from_value(json!({"backend": {"autoTls": {"ca": merged}}})).unwrap();
        Class::parse(SecretClass::new("tls", spec))
    }

    #[test]
    fn the_defaults_are_secret_operators() {
        let class = parse(json!({})).unwrap();
        let AutoTls {
            timing,
            is_generated,
            key_type,
            ..
        } = class.auto_tls().unwrap();
        let times = [timing.lifetime, timing.retirement, timing.longest_allowed]
            .map(|time| Spelled(time).to_string());
        assert_eq!(times, ["365d", "1h", "15d"]);
        assert_eq!((*is_generated, *key_type), (false, KeyType::Rsa2048));
    }

    #[test]
    fn a_fault_names_its_field() {
        for (ca, start) in [
            (
                json!({"caCertificateLifetime": "1y"}),
                "ca.caCertificateLifetime is \"1y\"",
            ),
            (
                json!({"caCertificateLifetime": "999999999d"}),
                "ca.caCertificateLifetime is \"999999999d\"",
            ),
            (
                json!({"caCertificateLifetime": "1h"}),
                "ca.caCertificateRetirementDuration is \"1h\"",
            ),
            (
                json!({"secret": {"namespace": "ns", "name": "a,b=c"}}),
                "ca.secret is \"a,b=c\"",
            ),
        ] {
            assert!(
                parse(ca.clone())
                    .unwrap_err()
                    .to_string()
                    .starts_with(start),
                "{ca}"
            );
        }
    }
}
