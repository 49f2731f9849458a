//! The rules for certificates that the kubelet requests: their options, and their times.

mod options;
mod validity;

use std::time::Duration;

use keyrail_volume::duration::MINUTE;

pub use self::{
    options::{Annotations, CertificateOptions, OPTIONS, meant_option},
    validity::{KUBELET_DELAY, SHORTEST, Validity},
};

/// The time that Kubernetes allows for a change of a ClusterTrustBundle to reach every Pod.
pub const BUNDLE_SPREADS_IN: Duration = MINUTE.saturating_mul(5);
