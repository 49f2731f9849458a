//! gRPC bindings for CSI, for kubelet plugin registration, and for the providers of outside stores.
//!
//! They are generated from `proto/` by `tests/bindings.rs`, which keeps the generator out of the
//! ordinary build.

#![warn(missing_docs)]
#![allow(unused_qualifications, reason = "generated code")]

use std::fmt;

pub use v1::*;

#[allow(missing_docs, reason = "generated code")]
mod v1 {
    include!("generated/csi.v1.rs");
}

/// The protocol of Secrets Store providers. The messages that hold secrets have no `Debug`.
#[allow(missing_docs, reason = "generated code")]
pub mod provider {
    include!("generated/v1alpha1.rs");
}

/// The protocol by which a plugin registers with the kubelet.
#[allow(missing_docs, reason = "generated code")]
pub mod registration {
    include!("generated/pluginregistration.rs");
}

/// Leaves out the volume context, which may hold a password or a token.
impl fmt::Debug for NodePublishVolumeRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NodePublishVolumeRequest")
            .field("target_path", &self.target_path)
            .finish_non_exhaustive()
    }
}
