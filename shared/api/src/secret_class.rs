//! SecretClass: where a volume's content comes from.

mod auto_tls;
mod cert_manager;
mod kerberos;

use std::{fmt, time::Duration};

pub use auto_tls::{AutoTls, Ca, KeyGeneration, RsaLength, TrustRoot};
pub use cert_manager::{CertManager, CertManagerIssuer, IssuerKind};
pub use kerberos::{ActiveDirectory, KerberosAdmin, KerberosKeytab, SamAccountName};
use keyrail_volume::{
    duration::{self, BadDuration},
    options::Renewal,
};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A source of certificates, keytabs or secrets that volumes ask for by name.
#[derive(Clone, Debug, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "secrets.stackable.tech", version = "v1alpha2", kind = "SecretClass", plural = "secretclasses")]
#[kube(doc = "A source of certificates, keytabs or secrets that volumes ask for by name.")]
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

/// A duration such as `1d12h`, with the units d, h, m, s and ms.
// It stays text until it is used, so that one bad class cannot break the list of all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct DurationText(pub String);

impl DurationText {
    pub fn parse(&self) -> Result<Duration, BadDuration> {
        duration::parse(&self.0)
    }
}

impl From<&str> for DurationText {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl fmt::Display for DurationText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
