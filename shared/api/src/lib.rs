//! The Kubernetes objects that Keyrail defines or reads.
//!
//! Doc comments on the types of custom resources become the descriptions in their CRDs, which
//! `kubectl explain` shows. Write them for users, and regenerate the CRDs as `tests/crds.rs` says.

#![warn(missing_docs)]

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
pub mod socket;
pub mod summary;
pub mod trust_store;

#[doc(hidden)]
pub use {keyrail_issuance::policy, secrets_store as store};
