//! What a record keeps of a certificate.

use jiff::SignedDuration;
pub use keyrail_node::reports::certificate_summary as summary;
use keyrail_pki::{CLOCK_SKEW, Certificate};

/// How long a leaf was meant to last. Ours are backdated for clock skew, which does not count.
pub fn lifetime(leaf: &Certificate) -> SignedDuration {
    let whole = leaf.not_after().duration_since(leaf.not_before());
    if whole > CLOCK_SKEW {
        whole - CLOCK_SKEW
    } else {
        whole
    }
}
