//! The Secret of a SecretSync: whose it is, and what it is to hold.

use aws_lc_rs::digest::{Context, SHA256};
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::OwnerReference};
use keyrail_api::secrets_store::{SecretSync, SyncedSecret};
use keyrail_provider::{Provided, inputs};
use keyrail_shape::Shape;
use keyrail_volume::{Notice, Reason};
use kube::{Resource, ResourceExt};

use crate::secret::{describe, value};

/// That of Kubernetes' own sync controller, so that its Secrets are taken over.
pub const LABEL: &str = "secrets-store.sync.x-k8s.io";

/// A digest of a Secret's data. It stays in memory, since a guess could be tested against it.
#[derive(Clone, Copy, PartialEq)]
pub struct Content([u8; 32]);

impl Content {
    pub fn of(secret: &Secret) -> Self {
        let (mut digest, mut bytes) = (Context::new(&SHA256), [0; 32]);
        for part in secret
            .data
            .iter()
            .flatten()
            .flat_map(|(key, value)| [key.as_bytes(), &value.0])
        {
            digest.update(&part.len().to_be_bytes());
            digest.update(part);
        }
        bytes.copy_from_slice(digest.finish().as_ref());
        Self(bytes)
    }
}

/// A restore or a new SecretSync of the same name has another UID, so owners count by name.
fn is_own(owner: &OwnerReference, name: &str) -> bool {
    owner.kind == SecretSync::kind(&()) && owner.name == name
}

pub fn check_ours(stored: &Secret, wanted: &SyncedSecret) -> Result<(), Notice> {
    let (name, type_) = (&wanted.name, stored.type_.as_deref().unwrap_or_default());
    let cause = if !stored.labels().contains_key(LABEL)
        || !stored
            .owner_references()
            .iter()
            .all(|it| is_own(it, name.as_str()))
    {
        "is another's, and is left alone: delete it, or rename the SecretSync".to_owned()
    } else if type_ != wanted.type_ {
        format!("has the type {type_}, and a type cannot change: delete the Secret")
    } else {
        return Ok(());
    };
    Err(Notice::new(
        Reason::NotOwned,
        format_args!("Secret {name} {cause}"),
    ))
}

pub fn desired(
    stored: Option<&Secret>,
    sync: &SecretSync,
    wanted: &SyncedSecret,
    shape: &Shape,
    files: &Provided,
) -> Result<Secret, Notice> {
    let keys = wanted.keys_for(shape, &inputs(files));
    let entry = |(key, name): (String, _)| {
        let fault = |what: &dyn std::fmt::Display| {
            Notice::new(
                Reason::SecretNotSynced,
                format_args!("key {key} is to come from the file {name}, which {what}"),
            )
        };
        let file = files.get(&name).ok_or_else(|| {
            let there = Vec::from_iter(files.keys().take(10).map(ToString::to_string)).join(", ");
            fault(&format_args!(
                "the class does not give. Among its files are: {there:.500}"
            ))
        })?;
        let value = value(wanted, &key, &file.bytes).map_err(|it| fault(&it))?;
        Ok((key, value))
    };
    let keys = keys.map_err(|fault| Notice::new(Reason::TemplateFailed, fault))?;
    // Many keys may name one large file.
    let length: usize = keys
        .values()
        .filter_map(|it| files.get(it))
        .map(|it| it.bytes.len())
        .sum();
    if keys.is_empty() || length > 1 << 20 {
        let cause = "the Secret would have no key, or over 1 MiB: check what the class fetches";
        return Err(Notice::new(Reason::SecretNotSynced, cause));
    }
    let mut secret = stored.cloned().unwrap_or_default();
    secret.data = Some(keys.into_iter().map(entry).collect::<Result<_, Notice>>()?);
    describe(&mut secret, wanted);
    secret.labels_mut().entry(LABEL.to_owned()).or_default();
    secret.metadata.annotations.take_if(|it| it.is_empty());
    secret.metadata.owner_references = Some(sync.owner_ref(&()).into_iter().collect());
    Ok(secret)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_secret_with_the_label_and_no_other_owner_is_written() {
        let wanted = SyncedSecret {
            name: "db".parse().unwrap(),
            type_: "Opaque".to_owned(),
            labels: Default::default(),
            annotations: Default::default(),
            keys: Default::default(),
        };
        let owner =
            |kind, name| json!([{"apiVersion": "v1", "kind": kind, "name": name, "uid": "1"}]);
        for (labels, owners, type_, is_ours) in [
            (
                json!({LABEL: ""}),
                owner("SecretSync", "db"),
                "Opaque",
                true,
            ),
            (json!({LABEL: ""}), json!([]), "Opaque", true),
            (json!({}), json!([]), "Opaque", false),
            (json!({}), owner("SecretSync", "db"), "Opaque", false),
            (
                json!({LABEL: ""}),
                owner("ExternalSecret", "db"),
                "Opaque",
                false,
            ),
            (
                json!({LABEL: ""}),
                json!([]),
                "kubernetes.io/service-account-token",
                false,
            ),
        ] {
            let stored =
                json!({"metadata": {"labels": labels, "ownerReferences": owners}, "type": type_});
            let found = check_ours(&serde_json::from_value(stored.clone()).unwrap(), &wanted);
            assert_eq!(found.is_ok(), is_ours, "{stored}");
        }
    }
}
