//! Volumes from outside stores, with `test-provider` as the provider.
#![cfg(test)]

mod coverage;
mod mounts;
mod restarts;
mod rotation;
mod scene;
mod secrets;
mod story;
mod tenants;
