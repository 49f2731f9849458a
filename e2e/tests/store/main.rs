//! Volumes from outside stores, with `test-provider` as the provider.
#![cfg(test)]

mod coverage;
mod mounts;
mod restarts;
mod rotation;
mod scene;
mod secrets;
mod shapes;
mod story;
mod sync_rights;
mod syncs;
mod tenants;
