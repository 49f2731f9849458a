//! What a record keeps of a certificate.

use jiff::SignedDuration;
use keyrail_api::summary::CertificateSummary;
use keyrail_pki::{CLOCK_SKEW, Certificate};

/// A copied Secret's certificate is a tenant's.
const LONGEST_TEXT: usize = 1000;

pub fn summary(leaf: &Certificate) -> CertificateSummary {
    let cut = |text: String| Some(text.chars().take(LONGEST_TEXT).collect());
    CertificateSummary {
        serial: cut(leaf.serial()),
        sha256: Some(leaf.sha256()),
        subject: cut(leaf.subject()),
        names: leaf.names().iter().map(ToString::to_string).collect(),
        issuer: leaf.issuer(),
        expires_at: leaf.not_after(),
    }
}

/// How long a leaf was meant to last. Ours are backdated for clock skew, which does not count.
pub fn lifetime(leaf: &Certificate) -> SignedDuration {
    let whole = leaf.not_after().duration_since(leaf.not_before());
    if whole > CLOCK_SKEW {
        whole - CLOCK_SKEW
    } else {
        whole
    }
}
