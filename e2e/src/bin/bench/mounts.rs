//! Measures mounts through the real socket, bus and API server.

mod bursts;
pub mod calls;
pub mod driver;
mod floors;
mod memory;
mod pods;
mod takeovers;
mod vault;

use std::path::PathBuf;

use anyhow::Result;
use keyrail_e2e::{Cluster, Sandbox, measure::heading};

use self::driver::Driver;

pub const SCOPE: (&str, &str) = ("scope", "node,pod,service=web");
const LISTENER: (&str, &str) = ("scope", "listener-volume=listener");
/// csi-node's default.
const READY_KEYS: f64 = 128.0;

#[derive(clap::Args)]
pub struct Flags {
    /// Measure only the calls, on another driver's socket
    #[arg(long, requires_all = ["kubelet_dir", "node"])]
    socket: Option<PathBuf>,
    /// The directory under which that driver accepts targets
    #[arg(long)]
    kubelet_dir: Option<PathBuf>,
    /// The Node that it serves, which must have no kubelet
    #[arg(long)]
    node: Option<String>,
    /// Leave out the rows that run real Pods
    #[arg(long, conflicts_with = "pods_only")]
    calls_only: bool,
    /// Leave out the others
    #[arg(long, conflicts_with = "socket")]
    pods_only: bool,
    /// How often to start Pods with claims, before a takeover and again after it
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u8).range(2..))]
    rounds: u8,
    /// Only time the first Pods after each of this many takeovers, stage by stage
    #[arg(long, exclusive = true, value_parser = clap::value_parser!(u8).range(1..))]
    takeovers: Option<u8>,
    /// Only compare a class under Vault with one whose CA is in a Secret
    #[arg(long, exclusive = true)]
    vault: bool,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(flags: Flags) -> Result<()> {
    heading("Mounts");
    if let (Some(socket), Some(kubelet), Some(node)) = (flags.socket, flags.kubelet_dir, flags.node)
    {
        calls::of_another_driver(&Driver {
            sandbox: Sandbox::new().await,
            node,
            kubelet,
            socket,
        })
        .await;
        return Ok(());
    }
    let cluster = Cluster::as_admin().await;
    crate::log_as_installed(&cluster).await;
    if flags.vault {
        vault::compare().await;
        return Ok(());
    }
    if let Some(takeovers) = flags.takeovers {
        takeovers::compare(takeovers.into()).await;
        return Ok(());
    }
    if !flags.pods_only {
        memory::when_idle(&cluster).await;
        calls::of_csi_node().await?;
    }
    if !flags.calls_only {
        pods::late_address().await;
        pods::starts(flags.rounds.into()).await;
    }
    Ok(())
}
