//! What a record keeps of a certificate.

use jiff::SignedDuration;
use keyrail_api::summary::CertificateSummary;
use keyrail_pki::{CLOCK_SKEW, Certificate};

pub fn summary(leaf: &Certificate) -> CertificateSummary {
    CertificateSummary {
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
