//! The Kubernetes objects that Keyrail defines or reads.

pub mod condition;
pub mod coverage;
pub mod gate;
pub mod listeners;
pub mod node;
pub mod pod;
pub mod policy;
pub mod search;
pub mod secret_class;
pub mod store;
pub mod summary;
pub mod trust_store;
