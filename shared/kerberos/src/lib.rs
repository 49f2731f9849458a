//! Kerberos names, keytabs and `krb5.conf`. Nothing here does I/O.

#![warn(missing_docs)]
// Callers pass the time in, so that tests can choose it. clippy.toml lists the clock reads.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod config;
mod keytab;
mod name;
mod password;
mod server;

pub use keytab::{BadKeytab, Keytab};
pub use name::{BadName, Principal, Realm};
pub use password::{NoKey, Password};
pub use server::{BadServer, Server};

/// Strips what editors and YAML blocks leave around a value.
fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        rng_seed: RngSeed::Fixed(88),
        failure_persistence: None,
        ..Config::default()
    }
}
