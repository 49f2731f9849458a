//! Keyrail beside real outside programs. `cargo xtask interop` runs these, and CI does not.
#![cfg(test)]

mod cert_manager;
mod envoy;
mod helm;
mod issuing;
mod postgres;
mod providers;
mod spire;
mod unattended;
mod vault;
