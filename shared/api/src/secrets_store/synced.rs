//! A Secret to fill from a store's files, as a class's `secretObjects` or a SecretSync describes it.

use std::collections::{BTreeMap, HashSet};

use keyrail_shape::{Fault, Inputs, Shape};
use keyrail_volume::{
    ObjectName,
    file_name::{FileName, is_key, is_key_character},
};
use kube::ResourceExt;

use super::{
    SecretSync,
    definition::{SecretObject, SecretObjectData},
};

/// The control plane would fill such a Secret with a token of any ServiceAccount that it names.
const TOKEN_TYPE: &str = "kubernetes.io/service-account-token";

/// A Kubernetes Secret that is kept in sync with a volume's files.
#[derive(Clone, Debug, PartialEq)]
pub struct SyncedSecret {
    /// The Secret's name, in the Pod's namespace.
    pub name: ObjectName,
    /// Its type. `Opaque` if the class gives none.
    pub type_: String,
    /// The labels that the class gives it.
    pub labels: BTreeMap<String, String>,
    /// The annotations that the class gives it.
    pub annotations: BTreeMap<String, String>,
    /// For each of its keys, the file that holds the value. Empty for all that the class's shape makes.
    pub keys: BTreeMap<String, FileName>,
}

/// Why an entry of `secretObjects` is not synced.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadSecretObject {
    /// Its `secretName` is missing or invalid.
    #[error("its secretName cannot be used: {0}")]
    Name(#[from] keyrail_volume::BadName),
    /// An earlier entry has the same `secretName`.
    #[error("an earlier entry has the same secretName: list all keys in one entry")]
    Repeated,
    /// It asks for a ServiceAccount token, which could be that of any ServiceAccount.
    #[error("the type {TOKEN_TYPE} is never synced: use `Opaque`")]
    TokenType,
    /// It lists no keys.
    #[error("it has no data: list its keys, or give the class extract or templates")]
    NoData,
    /// This key is not valid in a Secret.
    #[error("{0:?} is no key of a Secret: write 1 to 253 letters, digits, `-`, `_` and `.`")]
    Key(String),
    /// The `objectName` of this key is not a path inside the volume.
    #[error("the file of key {0} cannot be used: {1}")]
    File(String, keyrail_volume::file_name::BadFileName),
}

impl SyncedSecret {
    /// What a SecretSync asks for, where `shape` is its class's.
    pub fn of(sync: &SecretSync, shape: &Shape) -> Result<Self, BadSecretObject> {
        let target = sync.spec.secret_object.clone();
        let keys = target
            .data
            .into_iter()
            .flatten()
            .map(|it| SecretObjectData {
                object_name: Some(it.source_path),
                key: Some(it.target_key),
            });
        let object = SecretObject {
            secret_name: Some(sync.name_any()),
            type_: target.type_,
            labels: target.labels,
            annotations: target.annotations,
            data: Some(keys.collect()),
        };
        Self::parse(&object, shape, &HashSet::new())
    }

    /// Each of its keys with the file that holds the value, also if it lists none.
    pub fn keys_for(
        &self,
        shape: &Shape,
        files: &Inputs<'_>,
    ) -> Result<BTreeMap<String, FileName>, Fault> {
        if !self.keys.is_empty() {
            return Ok(self.keys.clone());
        }
        let key = |name: FileName| {
            (
                name.to_string().replace(|it| !is_key_character(it), "_"),
                name,
            )
        };
        Ok(shape.names(files)?.into_iter().map(key).collect())
    }

    pub(super) fn parse(
        object: &SecretObject,
        shape: &Shape,
        earlier: &HashSet<ObjectName>,
    ) -> Result<Self, BadSecretObject> {
        let trimmed = |text: &Option<String>| text.as_deref().unwrap_or_default().trim().to_owned();
        let name: ObjectName = trimmed(&object.secret_name).parse()?;
        if earlier.contains(&name) {
            return Err(BadSecretObject::Repeated);
        }
        let type_ = match trimmed(&object.type_) {
            type_ if type_.eq_ignore_ascii_case(TOKEN_TYPE) => {
                return Err(BadSecretObject::TokenType);
            }
            type_ if type_.is_empty() => "Opaque".to_owned(),
            type_ => type_,
        };
        let mut keys = BTreeMap::new();
        for entry in object.data.iter().flatten() {
            let key = trimmed(&entry.key);
            if !is_key(&key) {
                return Err(BadSecretObject::Key(key));
            }
            let file = trimmed(&entry.object_name)
                .parse()
                .map_err(|fix| BadSecretObject::File(key.clone(), fix))?;
            keys.insert(key, file);
        }
        if keys.is_empty() && shape.is_empty() {
            return Err(BadSecretObject::NoData);
        }
        let (labels, annotations) = (
            object.labels.clone().unwrap_or_default(),
            object.annotations.clone().unwrap_or_default(),
        );
        Ok(Self {
            name,
            type_,
            labels,
            annotations,
            keys,
        })
    }
}
