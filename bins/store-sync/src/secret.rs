//! Computes a synced Secret from the stored one and a Pod's files.

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString, api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use keyrail_api::secrets_store::SyncedSecret;
use keyrail_shape::{Fault, Inputs, Shape};
use keyrail_volume::{File, file_name::FileName};
use kube::ResourceExt;

use crate::tls::{self, BadTls};

/// The Secrets Store CSI Driver's label. Using the same one lets us take over its Secrets.
const MANAGED: &str = "secrets-store.csi.k8s.io/managed";
pub const SYNCED_FROM: &str = "keyrail.dev/synced-from";

/// What one Pod has to add to a Secret.
pub struct DesiredSecret<'a> {
    pub class: &'a str,
    pub secret: &'a SyncedSecret,
    pub shape: &'a Shape,
    pub files: &'a [File],
    pub is_fresh: bool,
    pub owners: &'a [OwnerReference],
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "something else made or controls it, so it is left alone: delete it, or choose another secretName"
    )]
    Foreign,
    #[error("SecretProviderClass {0} syncs it already: choose another secretName")]
    OtherClass(String),
    #[error(
        "it has the type {0}, and a type cannot change: delete it, or give the class that type"
    )]
    OtherType(String),
    #[error(
        "the volume has no file {0}: objectName is a file's path, so its alias if it has one. A Pod that is older than the entry needs a refresh"
    )]
    NoFile(FileName),
    #[error("the file {0} {1}")]
    Tls(FileName, BadTls),
    #[error(transparent)]
    Shape(#[from] Fault),
}

impl DesiredSecret<'_> {
    /// The Secret to write. `still_lists` says whether the named class still lists this Secret.
    pub fn apply(
        &self,
        stored: Option<&Secret>,
        still_lists: impl Fn(&str) -> bool,
    ) -> Result<Secret, Refusal> {
        stored.map_or(Ok(()), |stored| self.may_change(stored, still_lists))?;
        let mut secret = stored.cloned().unwrap_or_default();
        // Discard data that another class left, even if this class's files are not fresh.
        let is_from_other_class = secret
            .annotations()
            .get(SYNCED_FROM)
            .is_some_and(|class| class != self.class);
        secret.data = Some(
            self.data(
                secret
                    .data
                    .take()
                    .filter(|_| !is_from_other_class)
                    .unwrap_or_default(),
            )?,
        );
        describe(&mut secret, self.secret);
        secret
            .labels_mut()
            .insert(MANAGED.to_owned(), "true".to_owned());
        secret
            .annotations_mut()
            .insert(SYNCED_FROM.to_owned(), self.class.to_owned());
        for owner in self.owners {
            if secret
                .owner_references()
                .iter()
                .all(|existing| existing.uid != owner.uid)
            {
                secret.owner_references_mut().push(owner.clone());
            }
        }
        Ok(secret)
    }

    fn may_change(
        &self,
        stored: &Secret,
        still_lists: impl Fn(&str) -> bool,
    ) -> Result<(), Refusal> {
        let is_controlled = stored
            .owner_references()
            .iter()
            .any(|owner| owner.controller == Some(true));
        if is_controlled
            || stored
                .labels()
                .get(MANAGED)
                .is_none_or(|managed| managed != "true")
        {
            return Err(Refusal::Foreign);
        }
        if let Some(other) = stored
            .annotations()
            .get(SYNCED_FROM)
            .filter(|it| *it != self.class && still_lists(it))
        {
            return Err(Refusal::OtherClass(other.clone()));
        }
        stored
            .type_
            .clone()
            .filter(|type_| *type_ != self.secret.type_)
            .map_or(Ok(()), |it| Err(Refusal::OtherType(it)))
    }

    /// Files that are not fresh may be older than the Secret, so they only fill gaps.
    fn data(
        &self,
        mut stored: BTreeMap<String, ByteString>,
    ) -> Result<BTreeMap<String, ByteString>, Refusal> {
        let files = Inputs::from_iter(self.files.iter().map(|it| (&it.name, it.bytes.as_slice())));
        let mut data = BTreeMap::new();
        for (key, name) in self.secret.keys_for(self.shape, &files)? {
            let value = match (stored.remove(&key), files.get(&name)) {
                (Some(kept), _) if !self.is_fresh => kept,
                (_, Some(file)) => {
                    value(self.secret, &key, file).map_err(|it| Refusal::Tls(name, it))?
                }
                (_, None) => return Err(Refusal::NoFile(name)),
            };
            data.insert(key, value);
        }
        // A newer Pod's JSON may have more fields.
        if !self.is_fresh && self.secret.keys.is_empty() {
            data.append(&mut stored);
        }
        Ok(data)
    }
}

/// What `key` of the Secret gets from its file.
pub fn value(secret: &SyncedSecret, key: &str, file: &[u8]) -> Result<ByteString, BadTls> {
    Ok(ByteString(match (secret.type_.as_str(), key) {
        ("kubernetes.io/tls", "tls.crt") => tls::certificates(file)?,
        ("kubernetes.io/tls", "tls.key") => tls::key(file)?,
        _ => file.to_vec(),
    }))
}

/// Gives `secret` its name and type. Labels and annotations are merged, since other tools add theirs.
pub fn describe(secret: &mut Secret, wanted: &SyncedSecret) {
    secret.metadata.name = Some(wanted.name.to_string());
    secret.type_ = Some(wanted.type_.clone());
    secret.labels_mut().extend(wanted.labels.clone());
    secret.annotations_mut().extend(wanted.annotations.clone());
}

#[cfg(test)]
mod tests {
    use proptest::{collection, prelude::*, test_runner::RngSeed};

    use super::*;

    /// A Pod with `files` syncs the keys `a` and `b` of the class `app`. Only the class `live` also
    /// lists the Secret.
    fn sync(
        stored: Option<&Secret>,
        files: &[(&str, &str)],
        is_fresh: bool,
        owner: &str,
    ) -> Result<Secret, Refusal> {
        let secret = SyncedSecret {
            name: "db".parse().unwrap(),
            type_: "Opaque".to_owned(),
            labels: BTreeMap::new(),
            annotations: BTreeMap::new(),
            keys: ["a", "b"]
                .map(|key| (key.to_owned(), key.parse().unwrap()))
                .into(),
        };
        let files: Vec<_> = files
            .iter()
            .map(|(name, text)| File::new(&name.parse().unwrap(), *text))
            .collect();
        let owners = [OwnerReference {
            uid: owner.to_owned(),
            ..OwnerReference::default()
        }];
        DesiredSecret {
            class: "app",
            secret: &secret,
            shape: &Shape::default(),
            files: &files,
            is_fresh,
            owners: &owners,
        }
        .apply(stored, |it| it == "live")
    }

    const BOTH: [(&str, &str); 2] = [("a", "1"), ("b", "1")];

    #[test]
    fn a_class_that_takes_a_secret_over_replaces_its_values() {
        let mut stored = sync(None, &BOTH, true, "old").unwrap();
        stored
            .annotations_mut()
            .insert(SYNCED_FROM.to_owned(), "deleted".to_owned());
        assert_eq!(
            sync(Some(&stored), &[("a", "2"), ("b", "2")], false, "new")
                .unwrap()
                .data
                .unwrap()["a"]
                .0,
            b"2"
        );
    }

    #[test]
    fn only_a_synced_secret_that_nothing_else_claims_is_changed() {
        type Edit = fn(&mut Secret);
        let cases: [(Edit, _); 6] = [
            (|it| it.labels_mut().clear(), Some(Refusal::Foreign)),
            (
                |it| it.owner_references_mut()[0].controller = Some(true),
                Some(Refusal::Foreign),
            ),
            (|it| it.annotations_mut().clear(), None),
            (
                |it| {
                    drop(
                        it.annotations_mut()
                            .insert(SYNCED_FROM.into(), "gone".into()),
                    )
                },
                None,
            ),
            (
                |it| {
                    drop(
                        it.annotations_mut()
                            .insert(SYNCED_FROM.into(), "live".into()),
                    )
                },
                Some(Refusal::OtherClass("live".into())),
            ),
            (
                |it| it.type_ = Some("x".into()),
                Some(Refusal::OtherType("x".into())),
            ),
        ];
        for (edit, refusal) in cases {
            let mut stored = sync(None, &BOTH, true, "u").unwrap();
            edit(&mut stored);
            assert_eq!(sync(Some(&stored), &BOTH, true, "u").err(), refusal);
        }
        for stored in [None, sync(None, &BOTH, true, "u").ok()] {
            assert_eq!(
                sync(stored.as_ref(), &BOTH[..1], true, "u"),
                Err(Refusal::NoFile("b".parse().unwrap()))
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_last_fresh_value_stays_and_no_key_or_owner_is_lost(
            pods in collection::vec(("[0-9]", any::<bool>(), "[uvw]"), 1..8),
        ) {
            let (mut stored, mut newest) = (sync(None, &BOTH, true, "first").unwrap(), "1");
            for (value, is_fresh, owner) in &pods {
                // Only an old Pod can lack a file that the class lists.
                let files = &[("a", value.as_str()), BOTH[1]][..if *is_fresh { 2 } else { 1 }];
                let next = sync(Some(&stored), files, *is_fresh, owner).unwrap();
                newest = if *is_fresh { value } else { newest };
                let data = next.data.as_ref().unwrap();
                prop_assert_eq!([&data["a"].0[..], &data["b"].0], [newest.as_bytes(), b"1"]);
                prop_assert!(next.owner_references().starts_with(stored.owner_references()));
                prop_assert!(next.owner_references().iter().any(|existing| existing.uid == *owner));
                prop_assert_eq!(&sync(Some(&next), files, *is_fresh, owner).unwrap(), &next);
                stored = next;
            }
        }
    }
}
