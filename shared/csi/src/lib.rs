//! gRPC bindings for CSI, for kubelet plugin registration, and for the providers of outside stores.
//!
//! They are generated from `proto/` by `tests/bindings.rs`, which keeps the generator out of the ordinary build.
#![allow(unused_qualifications, reason = "generated code")]

use std::fmt;

include!("generated/csi.v1.rs");

/// The messages that hold secrets cannot be printed.
pub mod provider {
    include!("generated/v1alpha1.rs");
}

pub mod registration {
    include!("generated/pluginregistration.rs");
}

/// The volume context may hold a password or a token.
impl fmt::Debug for NodePublishVolumeRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NodePublishVolumeRequest")
            .field("target_path", &self.target_path)
            .finish_non_exhaustive()
    }
}
