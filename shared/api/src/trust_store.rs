//! TrustStore: a class's trust bundle, published as a ConfigMap or Secret.

use keyrail_volume::options::Format;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::Condition;

/// Which class's trust bundle to publish, and in what form.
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
    /// The SecretClass whose trust bundle is published.
    pub secret_class_name: String,
    /// The kind of object to write. It gets the TrustStore's name and namespace.
    #[serde(default)]
    pub target_kind: TargetKind,
    /// The format to write. `tls-pkcs12` has an empty password. If unset, the backend chooses.
    pub format: Option<Format>,
    /// The key that holds the bundle, in the format `tls-pem`.
    #[serde(default = "ca_crt")]
    pub tls_pem_ca_name: String,
}

/// The kind of object that a TrustStore writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "the variants are the kinds' own names")]
pub enum TargetKind {
    Secret,
    #[default]
    ConfigMap,
}

/// The state of the TrustStore, as the issuer reports it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct TrustStoreStatus {
    /// The condition `Ready` says whether the ConfigMap or Secret is current, and if not, why.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

fn ca_crt() -> String {
    "ca.crt".to_owned()
}
