//! The two custom resources, as they are stored.

use std::collections::BTreeMap;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, CustomResourceDefinitionVersion, JSONSchemaProps,
};
use kube::{CustomResource, CustomResourceExt, api::ApiResource};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "secrets-store.csi.x-k8s.io",
    version = "v1",
    kind = "SecretProviderClass",
    namespaced
)]
#[kube(
    plural = "secretproviderclasses",
    doc = "Says what a provider fetches from an outside store into a volume."
)]
#[kube(printcolumn(name = "Provider", type_ = "string", json_path = ".spec.provider"))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    /// The name of the provider's socket, without `.sock`.
    pub provider: Option<String>,
    /// Passed to the provider as they are.
    pub parameters: Option<BTreeMap<String, String>>,
    /// Secrets to keep from the volume's files.
    pub secret_objects: Option<Vec<SecretObject>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretObject {
    pub secret_name: Option<String>,
    #[serde(rename = "type")]
    pub type_: Option<String>,
    pub labels: Option<BTreeMap<String, String>>,
    pub annotations: Option<BTreeMap<String, String>>,
    pub data: Option<Vec<SecretObjectData>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretObjectData {
    /// The file's path in the volume.
    pub object_name: Option<String>,
    pub key: Option<String>,
}

/// What is mounted.
// The kind has a `status` and no `spec`. kube derives only the reverse, so `definitions` renames the field.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "secrets-store.csi.x-k8s.io",
    version = "v1",
    kind = "SecretProviderClassPodStatus",
    namespaced
)]
#[kube(
    plural = "secretproviderclasspodstatuses",
    doc = "Says which versions of a class's objects a Pod has."
)]
#[serde(rename_all = "camelCase")]
pub struct PodStatus {
    pub pod_name: Option<String>,
    pub secret_provider_class_name: Option<String>,
    pub target_path: Option<String>,
    pub mounted: Option<bool>,
    pub objects: Option<Vec<ObjectStatus>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ObjectStatus {
    pub id: Option<String>,
    pub version: Option<String>,
}

pub fn pod_status_resource() -> ApiResource {
    SecretProviderClassPodStatus::api_resource()
}

pub fn definitions() -> [CustomResourceDefinition; 2] {
    let class = reshaped(SecretProviderClass::crd(), |root| {
        // Exported manifests carry an empty one, which strict validation would refuse.
        let status = JSONSchemaProps {
            type_: Some("object".to_owned()),
            x_kubernetes_preserve_unknown_fields: Some(true),
            ..JSONSchemaProps::default()
        };
        root.properties
            .get_or_insert_default()
            .insert("status".to_owned(), status);
    });
    let status = reshaped(SecretProviderClassPodStatus::crd(), |root| {
        let fields = root.properties.get_or_insert_default();
        let status = fields.remove("spec").unwrap_or_default();
        fields.insert("status".to_owned(), status);
        root.required = None;
    });
    [class, status]
}

/// Also serves the same schema as `v1alpha1`, which old manifests name.
fn reshaped(
    mut crd: CustomResourceDefinition,
    reshape: impl Fn(&mut JSONSchemaProps),
) -> CustomResourceDefinition {
    let versions = &mut crd.spec.versions;
    versions
        .iter_mut()
        .filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut())
        .for_each(reshape);
    let old = versions
        .first()
        .cloned()
        .map(|current| CustomResourceDefinitionVersion {
            name: "v1alpha1".to_owned(),
            storage: false,
            deprecated: Some(true),
            ..current
        });
    versions.extend(old);
    crd
}
