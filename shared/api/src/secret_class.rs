//! SecretClass: where a volume's content comes from.

mod auto_tls;
mod cert_manager;
mod definition;
mod duration_text;
mod kerberos;
mod version;

use crate::condition::Condition;
pub use auto_tls::{AutoTls, Ca, KeyGeneration, RsaLength, TrustRoot};
pub use cert_manager::{CertManager, CertManagerIssuer, IssuerKind};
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
#[kube(group = "secrets.stackable.tech", version = "v1alpha2", kind = "SecretClass", plural = "secretclasses")]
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
}
