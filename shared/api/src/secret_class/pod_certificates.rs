use std::time::Duration;

use keyrail_issuance::pod_certificate::BUNDLE_SPREADS_IN;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DurationText, SecretClassSpec};

/// The settings of a class that signs PodCertificateRequests.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodCertificates {
    /// Whether the class signs them, and publishes the ClusterTrustBundle
    /// `keyrail.dev:<class>:bundle`.
    pub enabled: bool,
    /// The age at which the kubelet renews a certificate, if that comes before two thirds of its
    /// lifetime. Less than `10m` counts as `10m`. Nothing else makes the kubelet renew early, so
    /// this limits how fast a CA can be replaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renew_after: Option<DurationText>,
}

impl SecretClassSpec {
    /// Its `podCertificates`, if they are enabled.
    pub fn signer(&self) -> Option<&PodCertificates> {
        self.pod_certificates.as_ref().filter(|it| it.enabled)
    }

    /// The least time for which a new CA is trusted before it signs, however hurried the rotation.
    pub fn least_notice(&self) -> Duration {
        let of_kubelets = self.signer().map_or(Duration::ZERO, |_| BUNDLE_SPREADS_IN);
        of_kubelets
            .max(self.requesters_notice())
            .max(self.followers_notice())
    }
}
