//! Parses the fields that several backends have, with errors that name the field.

use std::time::Duration;

use keyrail_api::secret_class::{
    Curve, DurationText, KeyGeneration, Reference, RsaLength, TrustRoot,
};
use keyrail_kube::Key;
use keyrail_pki::KeyType;
use keyrail_volume::ObjectName;

use crate::watches::ObjectRef;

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

pub fn trust_root(field: &'static str, root: &TrustRoot) -> Result<ObjectRef, BadClass> {
    match root {
        TrustRoot::ConfigMap(reference) => key(field, reference).map(ObjectRef::ConfigMap),
        TrustRoot::Secret(reference) => key(field, reference).map(ObjectRef::Secret),
    }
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
