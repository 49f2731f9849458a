//! What csi-node says of a Pod's volumes, at `/volumes/<Pod UID>` on its admin port. It holds
//! nothing secret.

use k8s_openapi::jiff::Timestamp;
use keyrail_volume::{Notice, options::Renewal};
use serde::{Deserialize, Serialize};

/// The name of csi-node's gauge of volumes that are in trouble, without the prefix `keyrail_`.
pub const TROUBLE_METRIC: &str = "volumes_in_trouble";

/// An annotation on a Pod, for those who cannot reach the admin port. They set it to
/// [`REPORT_REQUESTED`], csi-node replaces that with the answer, and they remove it.
pub const REPORT_ANNOTATION: &str = "keyrail.dev/report";
/// How many Pod UIDs, with commas between them, the page `/pods/<UIDs>` takes.
pub const MOST_PODS: usize = 128;
/// The value of [`REPORT_ANNOTATION`] that asks for an answer.
pub const REPORT_REQUESTED: &str = "requested";

/// One volume's entry in the answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeReport {
    /// What the volume holds, and its schedule.
    #[serde(flatten)]
    pub summary: VolumeSummary,
    /// Set while its certificate has expired, is overdue or is no longer being renewed.
    pub trouble: Option<Notice>,
}

/// What a mounted volume holds, and when it is next renewed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeSummary {
    /// Its name in the Pod's spec.
    pub volume: String,
    /// Its SecretClass.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
    /// How it is renewed.
    pub renewal: Renewal,
    /// The certificate in its files, if they have one.
    pub certificate: Option<CertificateSummary>,
    /// What its program has read. `None` for a socket, and from 0.1.0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<ProgramSummary>,
    /// When csi-node is to replace its content, if that is scheduled.
    pub renew_at: Option<Timestamp>,
    /// When its Pod is to be restarted, if that is scheduled.
    pub restart_at: Option<Timestamp>,
}

impl VolumeSummary {
    /// When the certificate in use expires: the program's, or else that in the files.
    pub fn expires_at(&self) -> Option<Timestamp> {
        let held = self.program.as_ref().and_then(|it| it.expires_at);
        held.or(self.certificate.as_ref().map(|it| it.expires_at))
    }
}

/// What a volume's program holds, beside what its files have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProgramSummary {
    /// Its key, keystore or other secret.
    pub key: Version,
    /// Its trust bundle or truststore.
    pub trust: Version,
    /// The certificate that it holds, if that is an older one and could be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certificate: Option<CertificateSummary>,
    /// When that one expires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
}

/// Which version of a file a program holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Version {
    /// It has never opened the file.
    Unopened,
    /// What the file has now.
    Current,
    /// What the file had before.
    Older,
}

/// What people want to know of a volume's certificate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CertificateSummary {
    /// Its subject alternative names.
    pub names: Vec<String>,
    /// The distinguished name of the CA that signed it.
    pub issuer: String,
    /// When it expires.
    pub expires_at: Timestamp,
    /// Its serial number in hex. This and the next two are missing if an earlier release wrote it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serial: Option<String>,
    /// Its SHA-256 fingerprint in hex.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    /// Its own distinguished name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    /// The length of its key, if that is RSA.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rsa_bits: Option<u16>,
}

impl CertificateSummary {
    /// Whether `hex` is its serial number or its fingerprint. Leading zeros do not count.
    pub fn is_known_by(&self, hex: &str) -> bool {
        let mut known = self.serial.iter().chain(&self.sha256);
        known.any(|it| it.trim_start_matches('0') == hex.trim_start_matches('0'))
    }
}

/// csi-node's answer at `/certificates/<serial or fingerprint>`. It names no Pod, since every peer
/// of a Pod knows its serial.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sighting {
    /// Whether a volume on this node has that certificate.
    pub is_here: bool,
    /// How many certificates here have no serial on record.
    pub unknown: usize,
}
