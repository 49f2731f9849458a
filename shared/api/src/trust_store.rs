//! TrustStore: a class's trust, as a ConfigMap or Secret.

use keyrail_volume::options::Format;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::Condition;

#[allow(clippy::duplicated_attributes, reason = "each column has a type")]
#[derive(Clone, Debug, PartialEq, Eq, Hash, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "secrets.stackable.tech",
    version = "v1alpha1",
    kind = "TrustStore",
    namespaced
)]
#[kube(
    status = "TrustStoreStatus",
    doc = "Keeps what a SecretClass trusts in a ConfigMap or Secret of the same name."
)]
#[kube(printcolumn(name = "Class", type_ = "string", json_path = ".spec.secretClassName"))]
#[kube(printcolumn(
    name = "Ready",
    type_ = "string",
    json_path = ".status.conditions[0].status"
))]
#[kube(printcolumn(
    name = "Reason",
    type_ = "string",
    json_path = ".status.conditions[0].reason"
))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[serde(rename_all = "camelCase")]
pub struct TrustStoreSpec {
    pub secret_class_name: String,
    #[serde(default)]
    pub target_kind: TargetKind,
    /// Unset, it is the backend's own.
    pub format: Option<Format>,
    /// The key of the bundle in format `tls-pem`.
    #[serde(default = "ca_crt")]
    pub tls_pem_ca_name: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum TargetKind {
    Secret,
    #[default]
    ConfigMap,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct TrustStoreStatus {
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

fn ca_crt() -> String {
    "ca.crt".to_owned()
}
