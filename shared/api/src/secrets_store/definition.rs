//! The two custom resources, as they are stored.

use std::collections::BTreeMap;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, CustomResourceDefinitionVersion, JSONSchemaProps,
};
use keyrail_shape::Extract;
use kube::{CustomResource, CustomResourceExt, api::ApiResource};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Which provider fetches what, and which Secrets are synced from it.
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
    /// The provider, such as `vault`: the name of its socket, without `.sock`.
    pub provider: Option<String>,
    /// What to fetch. The provider defines these, and gets them unchanged.
    pub parameters: Option<BTreeMap<String, String>>,
    /// Files with a JSON object. Each of its fields becomes a further file.
    pub extract: Option<Vec<Extract>>,
    /// Further files, by path. Each is a Go template with no loops or variables, whose keys are the
    /// provider's files and the extracted fields.
    pub templates: Option<BTreeMap<String, String>>,
    /// The audiences of the tokens that a SecretSync gives the provider. The default is right for the
    /// providers `vault`, `openbao`, `aws` and `azure`.
    #[schemars(length(max = 4))]
    pub token_audiences: Option<Vec<String>>,
    /// Kubernetes Secrets to keep in sync with the volume's files.
    pub secret_objects: Option<Vec<SecretObject>>,
}

/// A Kubernetes Secret to keep in sync with the volume's files.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretObject {
    /// The Secret's name, in the Pod's namespace.
    pub secret_name: Option<String>,
    /// The Secret's type. Defaults to `Opaque`.
    #[serde(rename = "type")]
    pub type_: Option<String>,
    /// Labels to put on the Secret.
    pub labels: Option<BTreeMap<String, String>>,
    /// Annotations to put on the Secret.
    pub annotations: Option<BTreeMap<String, String>>,
    /// The Secret's keys, and the file that each comes from. If unset, they are all the files that
    /// `extract` and `templates` make.
    pub data: Option<Vec<SecretObjectData>>,
}

/// One key of a synced Secret.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretObjectData {
    /// The file's path in the volume.
    pub object_name: Option<String>,
    /// The key in the Secret that gets the file's content.
    pub key: Option<String>,
}

/// What is mounted.
// The kind has a `status` and no `spec`. kube derives only the reverse, so `definitions` renames
// the field.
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
    /// The Pod that has the volume.
    pub pod_name: Option<String>,
    /// The SecretProviderClass that the volume names.
    pub secret_provider_class_name: Option<String>,
    /// Where the volume is mounted on the node.
    pub target_path: Option<String>,
    /// Whether the volume is mounted.
    pub mounted: Option<bool>,
    /// The objects that the provider fetched, with their versions.
    pub objects: Option<Vec<ObjectStatus>>,
}

/// One object that the provider fetched.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ObjectStatus {
    /// The provider's identifier of the object.
    pub id: Option<String>,
    /// The version that is mounted, as the provider names it.
    pub version: Option<String>,
}

/// The API resource of SecretProviderClassPodStatus, for writing it as a dynamic object.
pub fn pod_status_resource() -> ApiResource {
    SecretProviderClassPodStatus::api_resource()
}

/// The CRDs of SecretProviderClass and SecretProviderClassPodStatus.
pub fn definitions() -> [CustomResourceDefinition; 2] {
    let class = reshaped(SecretProviderClass::crd(), |root| {
        // Exported manifests carry an empty `status`, which strict validation would refuse.
        let status = JSONSchemaProps {
            description: Some(
                "Not used. Exported manifests have it, so it is accepted.".to_owned(),
            ),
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
