//! An object that the gate judges.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;

use crate::policy::Labels;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct About {
    pub api_version: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub uid: Option<String>,
}

impl About {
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
    pub about: About,
    /// Its controller, or else its first owner.
    pub owner: Option<About>,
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
            about: About {
                api_version: api_version.to_owned(),
                kind: kind.to_owned(),
                namespace: namespace.to_owned(),
                name: metadata.name.unwrap_or_default(),
                uid: metadata.uid,
            },
            owner: owner.map(|owner| About {
                api_version: owner.api_version,
                kind: owner.kind,
                namespace: namespace.to_owned(),
                name: owner.name,
                uid: Some(owner.uid),
            }),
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

    /// Who it is when it was not created: the same for each attempt, so that repeats are folded.
    pub fn as_attempt(&self) -> About {
        let name = self
            .metadata("generateName")
            .unwrap_or(&self.about.name)
            .to_owned();
        About {
            name,
            uid: None,
            ..self.about.clone()
        }
    }
}
