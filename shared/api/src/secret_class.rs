//! SecretClass: where a volume's content comes from.

mod auto_tls;
mod cert_manager;
mod definition;
mod duration_text;
mod kerberos;
mod version;

use crate::condition::Condition;
pub use auto_tls::{AutoTls, Ca, Curve, KeyGeneration, RsaLength, TrustRoot};
pub use cert_manager::{CertManager, CertManagerIssuer};
pub use definition::definition;
pub use duration_text::DurationText;
pub use kerberos::{ActiveDirectory, KerberosAdmin, KerberosKeytab, SamAccountName};
use keyrail_volume::options::Renewal;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use version::Version;

/// A source of certificates, keytabs or secrets that volumes ask for by name.
#[derive(Clone, Debug, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "secrets.stackable.tech",
    version = "v1alpha2",
    kind = "SecretClass",
    plural = "secretclasses"
)]
#[kube(
    status = "SecretClassStatus",
    doc = "A source of certificates, keytabs or secrets that volumes ask for by name."
)]
pub struct SecretClassSpec {
    /// Exactly one backend.
    pub backend: Backend,
    /// The default of the volume option `keyrail.dev/renewal`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renewal: Option<Renewal>,
    /// Who may use the class, and for which names. Unset, anyone may, for the names of their scopes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<Policy>,
}

/// On a class. Each new value replaces its generated CA.
pub const ROTATE_CA: &str = "keyrail.dev/rotate-ca";
/// Beside that, how soon the old CA is to be gone. Pods are restarted early to make it so.
pub const ROTATE_CA_WITHIN: &str = "keyrail.dev/rotate-ca-within";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Policy {
    /// The namespaces that may use the class. `*` in a name stands for any text. Unset, all may.
    pub namespaces: Option<Vec<String>>,
    /// The ranges, in CIDR form, that an IP address must be in to be named. Unset, any may be.
    pub ip_ranges: Option<Vec<String>>,
    /// What volumes may ask for with `keyrail.dev/dns-names`. `*` stands for text within one label, and
    /// `{namespace}` for the Pod's.
    pub dns_names: Option<Vec<String>>,
    /// Lets volumes ask, with `keyrail.dev/spiffe`, for `spiffe://<this>/ns/<namespace>/sa/<ServiceAccount>`.
    pub spiffe_trust_domain: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Backend {
    /// Copies an existing Secret, found by its labels.
    K8sSearch(K8sSearch),
    /// Signs a certificate for each volume with a CA that is kept in a Secret.
    AutoTls(AutoTls),
    /// Asks cert-manager for a certificate for each volume.
    CertManager(CertManager),
    /// Makes a keytab for each volume.
    KerberosKeytab(Box<KerberosKeytab>),
}

impl Backend {
    pub fn name(&self) -> &'static str {
        match self {
            Self::K8sSearch(_) => "k8sSearch",
            Self::AutoTls(_) => "autoTls",
            Self::CertManager(_) => "certManager",
            Self::KerberosKeytab(_) => "kerberosKeytab",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct K8sSearch {
    /// Where to look for the Secret.
    pub search_namespace: SearchNamespace,
    /// The ConfigMap that TrustStores of this class copy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trust_store_config_map_name: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum SearchNamespace {
    /// The namespace of the Pod that asks.
    Pod {},
    /// One namespace for all Pods.
    Name(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Reference {
    pub name: String,
    pub namespace: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretClassStatus {
    #[serde(default)]
    pub conditions: Vec<Condition>,
    pub backend: Option<String>,
    /// When the CA that lasts longest expires.
    pub ca_expires_at: Option<String>,
    /// The last rotation that was asked for.
    pub rotation: Option<RotationStatus>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RotationStatus {
    /// The value of the annotation `keyrail.dev/rotate-ca`.
    pub request: String,
    pub phase: RotationPhase,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum RotationPhase {
    Refused,
    Requested,
    Publishing,
    Replacing,
    Complete,
}
