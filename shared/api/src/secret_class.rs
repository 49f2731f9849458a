//! SecretClass: where a volume's content comes from.

mod auto_tls;
mod bundles;
mod cert_manager;
mod certificate_requests;
mod definition;
mod duration_text;
mod kerberos;
mod pod_certificates;
mod spiffe;
mod vault;
mod version;

use keyrail_issuance::{
    CertificateDefaults,
    policy::{self, BadPolicy},
    rotation::CaHistory,
};
use keyrail_volume::{
    ObjectName,
    options::{RenewalMode, Subject},
};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::condition::Condition;

pub use auto_tls::{AdditionalRoots, AutoTls, Ca, Curve, KeyGeneration, RsaLength, TrustRoot};
pub use bundles::{BundleEndpoint, FederatedDomain, PublishBundle};
pub use cert_manager::{CertManager, CertManagerIssuer};
pub use certificate_requests::CertificateRequests;
pub use definition::definition;
pub use duration_text::DurationText;
pub use kerberos::{ActiveDirectory, KerberosAdmin, KerberosKeytab, SamAccountName};
pub use pod_certificates::PodCertificates;
pub use spiffe::{JwtAlgorithm, SdsRootCa, Spiffe};
pub use vault::Vault;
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
#[serde(rename_all = "camelCase")]
pub struct SecretClassSpec {
    /// Where the content of volumes comes from. Set exactly one backend.
    pub backend: Backend,
    /// The default of the volume option `keyrail.dev/renewal`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renewal: Option<RenewalMode>,
    /// The default of the volume option `keyrail.dev/subject`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<Subject>,
    /// The default of the volume option `keyrail.dev/short-names`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub short_names: Option<bool>,
    /// Who may use the class, and for which names. If unset, each namespace gets only what is its
    /// own, and the names of its Pods' nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<policy::PolicySpec>,
    /// Makes an autoTls class the signer `keyrail.dev/<class>`, for the `podCertificate` sources of
    /// projected volumes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_certificates: Option<PodCertificates>,
    /// Makes an autoTls class an issuer for cert-manager, as the `issuerRef`
    /// `{group: secrets.stackable.tech, kind: SecretClass, name: <class>}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificate_requests: Option<CertificateRequests>,
    /// Serves an autoTls class's CAs to other clusters, or to a SPIRE.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub publish_bundle: Option<PublishBundle>,
}

impl SecretClassSpec {
    /// A class of this backend, with the default of everything else.
    pub fn new(backend: Backend) -> Self {
        Self {
            backend,
            renewal: None,
            subject: None,
            short_names: None,
            policy: None,
            pod_certificates: None,
            certificate_requests: None,
            publish_bundle: None,
        }
    }

    /// Its policy, with the default that its backend needs.
    pub fn effective_policy(&self) -> Result<policy::Policy, BadPolicy> {
        let mut policy = policy::Policy::parse(self.policy.clone().unwrap_or_default())?;
        if let Backend::K8sSearch(search) = &self.backend
            && let SearchNamespace::Name(name) = &search.search_namespace
        {
            let home = ObjectName::typed(name).map_err(|fix| BadPolicy {
                field: "searchNamespace.name",
                value: name.clone(),
                fix: fix.to_string(),
            })?;
            policy.namespaces.default_to(home);
        }
        Ok(policy)
    }

    /// What its certificates have, unless a volume says otherwise.
    pub fn certificate_defaults(&self) -> CertificateDefaults {
        CertificateDefaults {
            subject: self.subject.unwrap_or_default(),
            short_names: self.short_names.unwrap_or_default(),
        }
    }
}

/// The class that the issuer creates, and that Stackable's products expect.
pub const DEFAULT_CLASS: &str = "tls";
/// An annotation on a class. Each new value starts a rotation of its generated CA.
pub const ROTATE_CA: &str = "keyrail.dev/rotate-ca";
/// An annotation that stands in for `status.caSecret`, on a class restored without its status.
pub const CA_SECRET: &str = "keyrail.dev/ca-secret";
/// An annotation beside [`ROTATE_CA`]: how soon the old CA must be gone. Pods are restarted early
/// to meet it.
pub const ROTATE_CA_WITHIN: &str = "keyrail.dev/rotate-ca-within";

/// What makes or finds the content of a class's volumes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "camelCase")]
pub enum Backend {
    /// Copies an existing Secret, found by its labels.
    K8sSearch(K8sSearch),
    /// Signs a certificate for each volume with a CA that is kept in a Secret, or under Vault.
    AutoTls(AutoTls),
    /// Asks cert-manager for a certificate for each volume.
    CertManager(CertManager),
    /// Makes a keytab for each volume.
    KerberosKeytab(Box<KerberosKeytab>),
}

impl Backend {
    /// Its key in a manifest.
    pub fn name(&self) -> &'static str {
        self.into()
    }
}

/// The settings of the backend that copies existing Secrets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct K8sSearch {
    /// Where to look for the Secret.
    pub search_namespace: SearchNamespace,
    /// The ConfigMap that TrustStores of this class copy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trust_store_config_map_name: Option<String>,
}

/// The namespace in which k8sSearch looks for Secrets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum SearchNamespace {
    /// The namespace of the Pod that asks.
    Pod {},
    /// One namespace for all Pods. Only its own may use the class, unless the policy lists others.
    Name(String),
}

/// An object in a given namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Reference {
    /// The object's name.
    pub name: String,
    /// The object's namespace.
    pub namespace: String,
}

/// The state of the class, as the issuer reports it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretClassStatus {
    /// The condition `Ready` says whether the class can serve volumes, and if not, why.
    /// With `podCertificates`, `SignsPodCertificates` says the same of those. With a
    /// `bundleEndpoint`, `BundlesCurrent` says whether it can be fetched.
    #[serde(default)]
    pub conditions: Vec<Condition>,
    /// The backend in use, such as `autoTls`.
    pub backend: Option<String>,
    /// When the CA that lasts longest expires.
    pub ca_expires_at: Option<String>,
    /// The Secret in which a CA was last seen, as `<namespace>/<name>`. If that Secret is emptied,
    /// the CA counts as lost.
    pub ca_secret: Option<String>,
    /// The CAs that have been in that Secret. A retired one is not trusted again when an old backup
    /// is restored. Remove this field to accept the Secret as it is.
    pub cas: Option<CaHistory>,
    /// The progress of the last CA rotation that was asked for with `keyrail.dev/rotate-ca`.
    pub rotation: Option<RotationStatus>,
    /// The Vaults whose roots the class trusts. One that is taken out of the spec stays here, and
    /// goes on signing, until its successor has reached every volume.
    #[schemars(length(max = Vault::MOST_IN_STATUS))]
    pub vaults: Option<Vec<Vault>>,
}

/// The progress of a CA rotation on demand.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RotationStatus {
    /// The value of the annotation `keyrail.dev/rotate-ca`.
    pub request: String,
    /// `Requested` until the new CA exists, `Publishing` while it is trusted but does not sign,
    /// `Replacing` while it signs and the class or any Pod still depends on the old CA, and then
    /// `Complete`. `Refused` if the rotation cannot go ahead.
    pub phase: RotationPhase,
    /// What happens next and when, or why the rotation was refused.
    pub message: String,
    /// When the old CA left the class's trust bundle. From then on, another rotation can start.
    pub withdrawn_at: Option<String>,
    /// How many running Pods may still have a certificate of the old CA, or trust it.
    pub dependent_pods: Option<u32>,
    /// The first few of those, as `<namespace>/<name>`, once they have had their time to drop it.
    #[schemars(length(max = RotationStatus::MOST_LAGGING))]
    pub lagging_pods: Option<Vec<String>>,
    /// How many of cert-manager's Certificates and lone CertificateRequests still have the old CA.
    pub dependent_certificates: Option<u32>,
    /// The first few of those, as `<kind> <namespace>/<name>`, once they have had their time.
    #[schemars(length(max = RotationStatus::MOST_LAGGING))]
    pub lagging_certificates: Option<Vec<String>>,
}

impl RotationStatus {
    /// The most Pods that it names.
    pub const MOST_LAGGING: usize = 20;

    /// With no count of Pods.
    pub fn new(request: &str, phase: RotationPhase, message: impl Into<String>) -> Self {
        Self {
            request: request.to_owned(),
            phase,
            message: message.into(),
            withdrawn_at: None,
            dependent_pods: None,
            lagging_pods: None,
            dependent_certificates: None,
            lagging_certificates: None,
        }
    }

    /// The first few of all that lag, as `<kind> <namespace>/<name>`, and how many more there are.
    pub fn lagging(&self) -> (Vec<String>, usize) {
        let pods = self.lagging_pods.iter().flatten();
        let certificates = self.lagging_certificates.iter().flatten().cloned();
        let named = Vec::from_iter(pods.map(|it| format!("Pod {it}")).chain(certificates));
        let counts = [self.dependent_pods, self.dependent_certificates];
        let all: usize = counts.iter().flatten().map(|it| *it as usize).sum();
        let more = all.saturating_sub(named.len());
        (named, more)
    }

    /// Whether something still depends on the old CA, though it has had its time.
    pub fn is_late(&self) -> bool {
        self.lagging_pods.is_some() || self.lagging_certificates.is_some()
    }

    /// Whether the class has yet to withdraw the old CA.
    pub fn is_under_way(&self) -> bool {
        !matches!(self.phase, RotationPhase::Refused | RotationPhase::Complete)
            && self.withdrawn_at.is_none()
    }
}

/// A step of a CA rotation on demand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum RotationPhase {
    /// It cannot go ahead. The message says why.
    Refused,
    /// The successor is being made.
    Requested,
    /// The successor is trusted, and does not sign yet.
    Publishing,
    /// The successor signs, and the class or a Pod still depends on the old CA.
    Replacing,
    /// Nothing depends on the old CA.
    Complete,
}
