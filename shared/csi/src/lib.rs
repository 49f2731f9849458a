//! gRPC bindings for CSI and for kubelet plugin registration.
//!
//! They are generated from `proto/` by `tests/bindings.rs`, which keeps the generator out of the ordinary build.
#![allow(unused_qualifications, reason = "generated code")]

use std::fmt;

include!("generated/csi.v1.rs");

pub mod registration {
    include!("generated/pluginregistration.rs");
}

/// The volume context may hold a password or a token.
impl fmt::Debug for NodePublishVolumeRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NodePublishVolumeRequest").field("target_path", &self.target_path).finish_non_exhaustive()
    }
}
