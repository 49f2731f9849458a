//! SPIFFE's documents: IDs, bundles and JWT-SVIDs, and the schedule of the keys that sign those.
//!
//! Everything here is a pure rule: time is passed in, and nothing does I/O.

#![warn(missing_docs)]
// Callers pass the time in, so that tests can choose it. clippy.toml lists the clock reads.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod audiences;
mod bundle;
mod id;
mod jwk;
pub mod jwt;
pub mod schedule;

pub use audiences::{Audiences, BadAudiences};
pub use bundle::{BadBundle, Bundle, Bundles, Parsed, Skipped};
pub use id::{BadId, SpiffeId, TrustDomain};
pub use jwk::Jwk;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(19),
        failure_persistence: None,
        ..Default::default()
    }
}
