//! Runs the real issuer, csi-node and restarter in one thread, on tokio's paused clock, and checks
//! Keyrail's promises at each step. `docs/simulation.md` describes it.
//!
//! `api`, `backend`, `nats` and `kubelet` stand in for the outside programs. `scenario` decides what happens,
//! and `promises` judges the outcome.

pub mod api;
mod audit;
mod backend;
mod cluster;
mod fault;
mod kubelet;
mod machine;
pub mod nats;
mod promises;
pub mod reach;
pub mod scenario;
mod volume;
mod workload;
mod world;
