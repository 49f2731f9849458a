use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::SecretClassSpec;

/// The kubelet updates a Secret's volume every 60 to 90 s, and cert-manager needs a moment before.
const SECRET_SPREADS_IN: Duration = Duration::from_secs(120);

/// The settings of a class that signs cert-manager's CertificateRequests.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CertificateRequests {
    /// Whether the class signs the approved ones whose `issuerRef` names it.
    pub enabled: bool,
    /// The users who may ask for the SPIFFE ID of any namespace that may use the class, as istio-csr
    /// does. Never list cert-manager's own, which asks for every Certificate.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub spiffe_requesters: Vec<String>,
}

impl SecretClassSpec {
    /// Its `certificateRequests`, if they are enabled.
    pub fn requests(&self) -> Option<&CertificateRequests> {
        self.certificate_requests.as_ref().filter(|it| it.enabled)
    }

    /// How long a new CA needs to reach the Pods that mount a Certificate's Secret.
    pub fn requesters_notice(&self) -> Duration {
        self.requests()
            .map_or(Duration::ZERO, |_| SECRET_SPREADS_IN)
    }
}
