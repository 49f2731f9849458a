//! gRPC bindings for the SPIFFE Workload API and for Envoy's Secret Discovery Service.
//!
//! They are generated from `proto/` by `tests/bindings.rs`, which keeps the generator out of the
//! ordinary build. No message has `Debug`, since most hold a key or a token.

#![warn(missing_docs)]
#![allow(unused_qualifications, reason = "generated code")]

/// The metadata that each call of the Workload API must carry, with the value `true`.
pub const SECURITY_HEADER: &str = "workload.spiffe.io";

/// The SPIFFE Workload API.
#[allow(missing_docs, reason = "generated code")]
pub mod workload {
    include!("generated/workload.rs");
}

/// Envoy's Secret Discovery Service.
#[allow(missing_docs, reason = "generated code")]
pub mod sds {
    include!("generated/envoy.service.secret.v3.rs");
}
