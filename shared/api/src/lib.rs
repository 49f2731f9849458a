//! The Kubernetes objects that Keyrail defines or reads.
//!
//! Doc comments on the types of custom resources become the descriptions in their CRDs, which
//! `kubectl explain` shows. Write them for users, and regenerate the CRDs as `tests/crds.rs` says.

#![warn(missing_docs)]
// The simulation runs this crate, so it reads no clock that the simulation cannot steer.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod cert_manager;
pub mod class_catalog;
pub mod cluster_trust_store;
pub mod condition;
pub mod coverage;
pub mod gate;
pub mod listeners;
pub mod node;
pub mod pod;
pub mod pod_certificate;
pub mod search;
pub mod secret_class;
pub mod secrets_store;
pub mod service;
pub mod socket;
pub mod summary;
pub mod trust_store;

/// An annotation on a namespace or CRD. While it is `true`, the API server refuses to delete that.
/// Keyrail's own namespace is kept unless it is `false`.
pub const KEEP_ANNOTATION: &str = "keyrail.dev/keep";
/// The admission policy that does so, and its binding. The issuer writes them.
pub const KEEP_POLICY: &str = "keyrail-keep";
