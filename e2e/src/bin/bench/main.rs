//! The benchmarks behind docs/performance.md. `cargo xtask bench` runs them on the dev cluster.

mod gate;
mod mounts;
mod peers;
mod plugin;
mod requests;
mod scale;
mod soak;
mod spiffe;
mod syncs;
mod tenants;
mod trust;

use clap::Parser;
use keyrail_e2e::{Cluster, Workload};

#[derive(Parser)]
enum Bench {
    /// The installed cluster-gate
    Gate(gate::Flags),
    /// Mounts, through the real socket, bus and API server
    Mounts(mounts::Flags),
    /// Mounts beside cert-manager's driver, and sockets beside SPIRE
    Peers(peers::Flags),
    /// The plugin beside kubectl, with many running Pods
    Plugin(plugin::Flags),
    /// cert-manager's requests, beside its own CA issuer
    Requests(requests::Flags),
    /// Simulated nodes on the real bus
    Scale(scale::Flags),
    /// Memory, descriptors and tasks over a long run
    Soak(soak::Flags),
    /// The Workload API
    Spiffe,
    /// SecretSyncs, and rolls on change
    Syncs(syncs::Flags),
    /// A neighbour of a hostile tenant
    Tenants(tenants::Flags),
    /// The signer of Pod certificates, and trust-distributor
    Trust(trust::Flags),
}

fn main() -> anyhow::Result<()> {
    match Bench::parse() {
        Bench::Gate(flags) => gate::run(flags),
        Bench::Mounts(flags) => mounts::run(flags),
        Bench::Peers(flags) => peers::run(flags),
        Bench::Plugin(flags) => plugin::run(flags),
        Bench::Requests(flags) => requests::run(flags),
        Bench::Scale(flags) => scale::run(flags),
        Bench::Soak(flags) => soak::run(flags),
        Bench::Spiffe => spiffe::run(),
        Bench::Syncs(flags) => syncs::run(flags),
        Bench::Tenants(flags) => tenants::run(flags),
        Bench::Trust(flags) => trust::run(flags),
    }
}

/// Takes back the dev overlay's `debug` level from the issuers, where it would be timed too.
async fn log_as_installed(cluster: &Cluster) {
    let issuers = Workload::new(cluster, "issuer");
    issuers.set_variable("KEYRAIL_LOG_LEVEL", None).await;
    issuers.until_settled().await;
}
