//! The parts that any of Keyrail's per-node binaries needs. What goes into a volume is left to the
//! binary.

#![warn(missing_docs)]
// The simulation runs this crate, so it reads the time from `keyrail_runtime::clock`.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod burst;
pub mod classes;
pub mod context;
pub mod driver;
pub mod events;
#[cfg(test)]
mod fixtures;
pub mod issuer;
pub mod keys;
pub mod kubelet;
pub mod limits;
pub mod node_name;
pub mod plugin;
pub mod pods;
pub mod renewal;
pub mod reports;
pub mod selinux;
pub mod token;
pub mod watchdog;
