//! What the end-to-end tests share. They run under `cargo xtask test`, which provides the cluster.
#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "a harness fails its test by panicking"
)]

pub mod audit;
pub mod bus;
pub mod cert_manager;
mod cluster;
pub mod endurance;
mod fake_node;
pub mod federation;
pub mod gate;
mod handshakes;
pub mod hostile;
mod installation;
pub mod kinds;
mod leaks;
pub mod manifests;
pub mod manual;
pub mod measure;
pub mod migration;
mod node_files;
mod objects;
mod old_client;
pub mod openssl;
pub mod outside;
mod own_servers;
pub mod plugin;
mod pod;
pub mod pod_certificate;
mod pod_logs;
mod process;
pub mod provider;
pub mod realm;
mod records;
mod relay;
pub mod replicas;
mod sandbox;
pub mod socket;
pub mod spire;
mod starts;
pub mod syncs;
pub mod unattended;
mod undo;
pub mod vault;
mod volume;
mod wait;
mod workload;

pub use cluster::{Cluster, NODE1_IP, SYSTEM, has_kubelet, state_file, unique};
pub use fake_node::{FakeNode, Mount};
pub use handshakes::Handshakes;
pub use installation::Installation;
pub use leaks::leak_in;
pub use node_files::daemon;
pub use objects::{Objects, condition, name, text, uid};
pub use old_client::OldClient;
pub use own_servers::OwnServers;
pub use pod::{Options, PodSpec, is_ready, restart_time};
pub use pod_logs::PodLogs;
pub use process::{Process, http_get, kubectl, output, run_advice};
pub use records::Records;
pub use relay::Relay;
pub use sandbox::{Sandbox, lay_over};
pub use starts::Starts;
pub use undo::Undo;
pub use volume::Volume;
pub use wait::{eventually, eventually_within, promptly, soon, until};
pub use workload::{Frozen, Workload};
