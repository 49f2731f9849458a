//! What a volume may ask for, and what that entitles it to.
//!
//! Everything here is a pure rule: time and chance are passed in, and nothing does I/O.

#![warn(missing_docs)]
// Callers pass the time in, so that tests can choose it. clippy.toml lists the clock reads.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod address;
pub mod duration;
mod file;
pub mod file_name;
pub mod keys;
pub mod lifetime;
mod notice;
mod object_name;
pub mod options;
mod reason;
pub mod scope;

pub use file::{File, FileRole};
pub use notice::{Detail, Notice};
pub use object_name::{BadName, ObjectName, PodId, Uid};
pub use reason::{Effect, Reason, Step};

/// The name of the CSI driver, of its StorageClass and of its provisioner.
pub const DRIVER: &str = "secrets.stackable.tech";

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(2026),
        failure_persistence: None,
        ..Default::default()
    }
}
