//! A Secret, ConfigMap or SecretProviderClass, read so that no value is ever copied out of the
//! response.

use std::{borrow::Cow, collections::BTreeMap};

use keyrail_api::gate::binary_key;
use kube::{
    Resource,
    api::{ApiResource, DynamicObject, ObjectMeta},
    core::DynamicResourceScope,
};
use serde::{Deserialize, Deserializer, de::IgnoredAny};

use crate::verdict::Names;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NamesView {
    #[serde(deserialize_with = "identity")]
    metadata: ObjectMeta,
    data: Option<BTreeMap<String, IgnoredAny>>,
    binary_data: Option<BTreeMap<String, IgnoredAny>>,
    spec: Option<ProviderSpec>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ProviderSpec {
    secret_objects: Option<Vec<Synced>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Synced {
    secret_name: Option<String>,
}

/// Leaves out the annotations, where `kubectl apply` keeps a copy of the values.
fn identity<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Identity {
        namespace: Option<String>,
        name: Option<String>,
        resource_version: Option<String>,
    }
    let Identity {
        namespace,
        name,
        resource_version,
    } = Identity::deserialize(deserializer)?;
    Ok(ObjectMeta {
        namespace,
        name,
        resource_version,
        ..ObjectMeta::default()
    })
}

impl NamesView {
    pub fn into_names(self) -> Names {
        let binary = self.binary_data.into_iter().flat_map(BTreeMap::into_keys);
        let keys = self.data.into_iter().flat_map(BTreeMap::into_keys);
        let keys = keys.chain(binary.map(|it| binary_key(&it)));
        let synced = self
            .spec
            .and_then(|spec| spec.secret_objects)
            .into_iter()
            .flatten();
        // The driver trims these too.
        keys.chain(synced.filter_map(|it| Some(it.secret_name?.trim().to_owned())))
            .collect()
    }
}

impl Resource for NamesView {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::kind(resource)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::group(resource)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::version(resource)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::plural(resource)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_names_survive_reading() {
        let metadata = json!({"name": "s", "annotations": {"last-applied": "hunter2"}, "labels": {"a": "hunter2"}});
        let synced = json!({"secretObjects": [{"secretName": " c\n"}, {}], "parameters": {"token": "hunter2"}});
        let object = json!({"metadata": metadata, "data": {"a": "hunter2"}, "binaryData": {"b": "hunter2"}, "spec": synced});
        let view: NamesView = serde_json::from_value(object).unwrap();
        assert!(!format!("{view:?}").contains("hunter2"));
        assert_eq!(Vec::from_iter(view.into_names()), ["a", "binary:b", "c"]);
    }
}
