//! An object that the gate judges.

use k8s_openapi::{
    api::core::v1::ObjectReference, apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;

use crate::policy::Labels;

/// Identifies an object of any kind, for Events and patches.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectId {
    pub api_version: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub uid: Option<String>,
}

impl ObjectId {
    pub fn of_owner(owner: OwnerReference, namespace: &str) -> Self {
        Self {
            api_version: owner.api_version,
            kind: owner.kind,
            namespace: namespace.to_owned(),
            name: owner.name,
            uid: Some(owner.uid),
        }
    }

    pub fn group(&self) -> &str {
        self.api_version
            .split_once('/')
            .map_or("", |(group, _)| group)
    }

    pub fn reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: Some(self.api_version.clone()),
            kind: Some(self.kind.clone()),
            namespace: Some(self.namespace.clone()),
            name: Some(self.name.clone()),
            uid: self.uid.clone(),
            ..ObjectReference::default()
        }
    }
}

pub struct Subject {
    pub id: ObjectId,
    /// Its controller, or else its first owner.
    pub owner: Option<ObjectId>,
    pub labels: Labels,
    pub object: Value,
}

impl Subject {
    pub fn new(api_version: &str, kind: &str, namespace: &str, mut object: Value) -> Self {
        if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.remove("managedFields");
        }
        let metadata = ObjectMeta::deserialize(&object["metadata"]).unwrap_or_default();
        let owner = metadata
            .owner_references
            .into_iter()
            .flatten()
            .min_by_key(|owner| owner.controller != Some(true));
        Self {
            id: ObjectId {
                api_version: api_version.to_owned(),
                kind: kind.to_owned(),
                namespace: namespace.to_owned(),
                name: metadata.name.unwrap_or_default(),
                uid: metadata.uid,
            },
            owner: owner.map(|owner| ObjectId::of_owner(owner, namespace)),
            labels: metadata.labels.unwrap_or_default(),
            object,
        }
    }

    /// A field of `metadata` that is text.
    pub fn metadata(&self, field: &str) -> Option<&str> {
        self.object["metadata"][field]
            .as_str()
            .filter(|text| !text.is_empty())
    }

    /// The identity of an object whose creation may be denied. It has no UID and prefers
    /// `generateName`, so that repeated attempts count as one.
    pub fn as_attempt(&self) -> ObjectId {
        let name = self
            .metadata("generateName")
            .unwrap_or(&self.id.name)
            .to_owned();
        ObjectId {
            name,
            uid: None,
            ..self.id.clone()
        }
    }
}
