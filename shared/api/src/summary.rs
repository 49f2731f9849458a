//! What csi-node says of a Pod's volumes, at `/volumes/<Pod UID>` on its admin port. It holds nothing secret.

use k8s_openapi::jiff::Timestamp;
use keyrail_volume::options::Renewal;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeSummary {
    pub volume: String,
    pub renewal: Renewal,
    pub certificate: Option<CertificateSummary>,
    pub renew_at: Option<Timestamp>,
    pub restart_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CertificateSummary {
    pub names: Vec<String>,
    pub issuer: String,
    pub expires_at: Timestamp,
}
