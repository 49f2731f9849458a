//! The spec and annotations of an autoTls class, parsed.

use std::{collections::BTreeMap, time::Duration};

use keyrail_api::secret_class::{
    self as api, AdditionalRoots, CA_SECRET, ROTATE_CA, ROTATE_CA_WITHIN, Reference, RotationPhase,
    SecretClassStatus,
};
use keyrail_issuance::rotation::{CaHistory, RotationPolicy};
use keyrail_kube::Key;
use keyrail_pki::KeyType;
use keyrail_volume::duration::{self, DAY, Spelled};

use super::{
    sign::GENERIC_NAME,
    vault::{Observed, Vault},
};
use crate::{
    backend::fields::{self, BadClass},
    watches::ObjectRef,
};

/// A quarter of it is the longest certificate, and X.509 counts in whole seconds.
const SHORTEST_ACTIVE_LIFE: Duration = Duration::from_secs(4);
const LONGEST_LIFE: Duration = DAY.saturating_mul(365 * 1000);

/// secret-operator's, because people and their scripts recognise the CA by it.
const DEFAULT_CA_NAME: &str = "secret-operator self-signed";

#[derive(Debug)]
pub struct Settings {
    pub secret: Key,
    /// Keyrail makes and removes the CAs in that Secret.
    pub is_generated: bool,
    pub vault: Option<Vault>,
    /// Those that the status names, under whose roots the class may still have to sign.
    former_vaults: Vec<Vault>,
    /// The common name of the next generated CA.
    pub ca_name: String,
    /// The class's status or annotation says that a CA has been in that Secret.
    pub has_had_ca: bool,
    /// Which, as far as the status says.
    pub history: CaHistory,
    pub key_type: KeyType,
    pub rotation_policy: RotationPolicy,
    /// The class's `minCertificateLifetime`.
    pub shortest: Duration,
    pub roots: Vec<ObjectRef>,
    pub rotation: Option<RotationRequest>,
}

/// A request to replace the CA now.
#[derive(Debug)]
pub struct RotationRequest {
    pub request: String,
    /// An error says why the request is refused. That must not keep the class from serving.
    pub within: Result<Option<Duration>, String>,
    /// The class's status shows no outcome of it yet. The Secret records that too, but may have
    /// been lost.
    pub is_open: bool,
    /// The status shows that the old CA has been withdrawn.
    pub is_complete: bool,
}

impl Settings {
    pub fn parse(
        spec: &api::AutoTls,
        annotations: &BTreeMap<String, String>,
        status: &SecretClassStatus,
    ) -> Result<Self, BadClass> {
        let key = |reference: &Reference| fields::key("additionalTrustRoots", reference);
        let root = |root: &AdditionalRoots| match root {
            AdditionalRoots::ConfigMap(it) => Some(key(it).map(ObjectRef::ConfigMap)),
            AdditionalRoots::Secret(it) => Some(key(it).map(ObjectRef::Secret)),
            AdditionalRoots::BundleEndpoint(_) => None,
        };
        let rotation = |request: &String| {
            let progress = status.rotation.as_ref().filter(|it| it.request == *request);
            let phase = progress.map_or(RotationPhase::Requested, |it| it.phase);
            RotationRequest {
                request: request.clone(),
                within: within(spec, annotations),
                is_open: phase == RotationPhase::Requested,
                is_complete: phase == RotationPhase::Complete
                    || progress.is_some_and(|it| it.withdrawn_at.is_some()),
            }
        };
        let (secret, rotation_policy) = (
            fields::key("ca.secret", &spec.ca.secret)?,
            rotation_policy(spec)?,
        );
        let has_had_ca =
            status.ca_secret.as_ref().or(annotations.get(CA_SECRET)) == Some(&secret.to_string());
        Ok(Self {
            has_had_ca,
            history: status
                .cas
                .clone()
                .filter(|_| has_had_ca)
                .unwrap_or_default(),
            secret,
            is_generated: spec.ca.auto_generate,
            vault: spec.ca.vault.as_deref().map(Vault::parse).transpose()?,
            former_vaults: status
                .vaults
                .iter()
                .flatten()
                .flat_map(Vault::parse)
                .collect(),
            ca_name: ca_name(&spec.ca)?,
            key_type: fields::key_type(spec.ca.key_generation),
            rotation_policy,
            shortest: shortest(spec, &rotation_policy)?,
            roots: spec
                .additional_trust_roots
                .iter()
                .filter_map(root)
                .collect::<Result<_, _>>()?,
            rotation: annotations.get(ROTATE_CA).map(rotation),
        })
    }

    /// Whether the CAs are generated, and are to have successors.
    pub fn generates(&self) -> bool {
        self.is_generated && self.vault.is_none()
    }

    /// The spec's comes first.
    pub fn vaults(&self) -> impl Iterator<Item = &Vault> {
        self.vault.iter().chain(&self.former_vaults)
    }

    pub fn vault_of(&self, root: &Observed) -> Option<&Vault> {
        self.vaults().find(|vault| vault.id == root.vault)
    }

    pub fn ca_secret(&self) -> ObjectRef {
        ObjectRef::Secret(self.secret.clone())
    }
}

fn ca_name(ca: &api::Ca) -> Result<String, BadClass> {
    let name = ca.common_name.as_deref().map_or(DEFAULT_CA_NAME, str::trim);
    // Clients take a leaf that has its CA's name for self-signed.
    if name.is_empty() || name == GENERIC_NAME {
        return Err(BadClass::field(
            "ca.commonName",
            name,
            "name the CA, or remove the field",
        ));
    }
    Ok(name.to_owned())
}

fn within(
    spec: &api::AutoTls,
    annotations: &BTreeMap<String, String>,
) -> Result<Option<Duration>, String> {
    if !spec.ca.auto_generate && spec.ca.vault.is_none() {
        return Err("the CA is not generated: add a successor to its Secret yourself".to_owned());
    }
    let parse = |text: &String| {
        duration::parse(text).map_err(|fix| format!("{ROTATE_CA_WITHIN} is {text:?}: {fix}"))
    };
    annotations.get(ROTATE_CA_WITHIN).map(parse).transpose()
}

fn shortest(spec: &api::AutoTls, rotation_policy: &RotationPolicy) -> Result<Duration, BadClass> {
    const SHORTEST: &str = "minCertificateLifetime";
    let Some(text) = &spec.min_certificate_lifetime else {
        return Ok(Duration::ZERO);
    };
    let (shortest, longest) = (
        fields::duration(SHORTEST, text)?,
        rotation_policy.longest_certificate(),
    );
    if shortest > longest {
        let fix = format!(
            "allow at most {}, which is the class's longest certificate",
            Spelled(longest)
        );
        return Err(BadClass::field(SHORTEST, text, fix));
    }
    Ok(shortest)
}

fn rotation_policy(spec: &api::AutoTls) -> Result<RotationPolicy, BadClass> {
    const LIFETIME: &str = "ca.caCertificateLifetime";
    const RETIREMENT: &str = "ca.caCertificateRetirementDuration";
    const LONGEST: &str = "maxCertificateLifetime";
    let rotation_policy = RotationPolicy {
        lifetime: fields::duration(LIFETIME, &spec.ca.ca_certificate_lifetime)?,
        retirement: fields::duration(RETIREMENT, &spec.ca.ca_certificate_retirement_duration)?,
        longest_allowed: fields::duration(LONGEST, &spec.max_certificate_lifetime)?,
    };
    if rotation_policy.lifetime > LONGEST_LIFE {
        Err(BadClass::field(
            LIFETIME,
            &spec.ca.ca_certificate_lifetime,
            format!("allow at most {}", Spelled(LONGEST_LIFE)),
        ))
    } else if rotation_policy.active_life() < SHORTEST_ACTIVE_LIFE {
        let fix = format!(
            "make it at least {} shorter than {LIFETIME}, which is {}",
            Spelled(SHORTEST_ACTIVE_LIFE),
            Spelled(rotation_policy.lifetime)
        );
        Err(BadClass::field(
            RETIREMENT,
            &spec.ca.ca_certificate_retirement_duration,
            fix,
        ))
    } else if rotation_policy.longest_allowed < Duration::from_secs(1) {
        Err(BadClass::field(
            LONGEST,
            &spec.max_certificate_lifetime,
            "allow at least 1s",
        ))
    } else {
        Ok(rotation_policy)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Parses a minimal spec, with the fields of `ca` added.
    fn parse(ca: Value) -> Result<Settings, BadClass> {
        let mut merged = json!({"secret": {"namespace": "ns", "name": "ca"}});
        merged
            .as_object_mut()
            .unwrap()
            .extend(ca.as_object().unwrap().clone());
        let spec = serde_json::from_value(json!({"ca": merged})).unwrap();
        Settings::parse(&spec, &BTreeMap::new(), &SecretClassStatus::default())
    }

    #[test]
    fn the_defaults_are_secret_operators() {
        let Settings {
            rotation_policy: policy,
            is_generated,
            key_type,
            ..
        } = parse(json!({})).unwrap();
        let times = [policy.lifetime, policy.retirement, policy.longest_allowed]
            .map(|time| Spelled(time).to_string());
        assert_eq!(times, ["365d", "1h", "15d"]);
        assert_eq!((is_generated, key_type), (false, KeyType::Rsa2048));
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
