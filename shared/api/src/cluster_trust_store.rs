//! ClusterTrustStore: the trust of several classes, published in many namespaces.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{condition::Condition, gate::Selector};

/// An annotation on a webhook configuration, APIService or CRD. It names the class whose trust is
/// kept in that object's `caBundle`.
pub const INJECT_CA: &str = "keyrail.dev/inject-ca-from-class";
/// The label of the ConfigMaps that ClusterTrustStores write.
pub const LABEL: &str = "keyrail.dev/cluster-trust-store";

/// Which trust to publish, where, and in what form.
#[allow(clippy::duplicated_attributes, reason = "each column has a type")]
#[derive(Clone, Debug, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "keyrail.dev",
    version = "v1alpha1",
    kind = "ClusterTrustStore"
)]
#[kube(
    status = "ClusterTrustStoreStatus",
    doc = "Keeps what SecretClasses trust in a ConfigMap of the same name, in each matching namespace."
)]
#[kube(printcolumn(
    name = "Namespaces",
    type_ = "integer",
    json_path = ".status.namespaces"
))]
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
pub struct ClusterTrustStoreSpec {
    /// The autoTls classes whose trust is published. A namespace gets that of each class whose
    /// policy admits it.
    #[serde(default)]
    #[schemars(length(max = 32))]
    pub secret_class_names: Vec<String>,
    /// More certificates, which every matching namespace gets.
    #[serde(default)]
    #[schemars(length(max = 32))]
    pub additional_trust_roots: Vec<AdditionalRoots>,
    /// Adds the roots of the public web, from Mozilla's list as of Keyrail's release.
    #[serde(default)]
    pub public_roots: bool,
    /// The namespaces that get the ConfigMap. If unset or empty, all do.
    #[serde(default)]
    pub namespace_selector: Selector,
    /// `tls-pem`, or `tls-pkcs12` with an empty password.
    #[serde(default)]
    pub format: TrustFormat,
    /// The ConfigMap's key. For `tls-pem` it ends in `.crt` or `.pem`, and is `ca.crt` by default.
    /// For `tls-pkcs12` it is `cacerts` or ends in `.p12` or `.pfx`, and is `truststore.p12` by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub key: Option<String>,
}

/// A source of more certificates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AdditionalRoots {
    /// One key of a ConfigMap. Whoever may edit it decides what the matching namespaces trust.
    pub config_map: ConfigMapKey,
}

/// One key of a ConfigMap.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ConfigMapKey {
    /// The ConfigMap's namespace.
    pub namespace: String,
    /// The ConfigMap's name.
    pub name: String,
    /// The key, which holds certificates in PEM or DER.
    #[serde(default = "ca_crt")]
    pub key: String,
}

/// The form in which trust is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[expect(missing_docs, reason = "the field that has one describes them")]
pub enum TrustFormat {
    #[default]
    TlsPem,
    TlsPkcs12,
}

/// The state of the ClusterTrustStore, as trust-distributor reports it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterTrustStoreStatus {
    /// The condition `Ready` says whether every ConfigMap is current, and if not, why.
    #[serde(default)]
    pub conditions: Vec<Condition>,
    /// In how many namespaces the ConfigMap is current. Unset while a source cannot be read.
    pub namespaces: Option<i32>,
}

fn ca_crt() -> String {
    "ca.crt".to_owned()
}
