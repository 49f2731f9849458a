//! Times Keyrail in turns with its peers, through one client. It builds none of them.

mod mounts;
mod sockets;

use std::time::Duration;

use anyhow::Result;
use keyrail_e2e::{
    Cluster,
    measure::{memory_mib, percentile},
};

#[derive(clap::Args)]
#[command(arg_required_else_help = true)]
pub struct Flags {
    /// cert-manager's controller
    #[arg(long, requires_all = ["cert_manager_crds", "cert_manager_driver"])]
    cert_manager: Option<String>,
    /// A file or folder with its CRDs
    #[arg(long, requires = "cert_manager")]
    cert_manager_crds: Option<String>,
    /// Its CSI driver
    #[arg(long, requires = "cert_manager")]
    cert_manager_driver: Option<String>,
    /// SPIRE's server
    #[arg(long, requires = "spire_agent")]
    spire_server: Option<String>,
    /// SPIRE's agent
    #[arg(long, requires = "spire_server")]
    spire_agent: Option<String>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(flags: Flags) -> Result<()> {
    crate::log_as_installed(&Cluster::as_admin().await).await;
    if let Some((server, agent)) = flags.spire_server.zip(flags.spire_agent) {
        sockets::compare(&server, &agent).await?;
    }
    if let (Some(controller), Some(crds), Some(driver)) = (
        flags.cert_manager,
        flags.cert_manager_crds,
        flags.cert_manager_driver,
    ) {
        mounts::compare(&controller, &crds, &driver).await?;
    }
    Ok(())
}

pub fn heading(peer: &str) {
    println!("| Median | Keyrail | {peer} | Ratio |\n| --- | --- | --- | --- |");
}

pub fn median(times: &[Duration]) -> Duration {
    percentile(times.to_vec(), 50)
}

pub fn row(what: &str, ours: Duration, theirs: Duration) {
    println!(
        "| {what} | {ours:.2?} | {theirs:.2?} | {:.1} |",
        theirs.div_duration_f64(ours)
    );
}

fn memory_row(ours: u32, theirs: u32) {
    for (what, field) in [
        ("A node's idle memory: resident", "VmRSS"),
        ("Of that, data", "RssAnon"),
    ] {
        let [ours, theirs] = [ours, theirs].map(|it| memory_mib(it, field));
        println!(
            "| {what} | {ours:.1} MiB | {theirs:.1} MiB | {:.1} |",
            theirs / ours
        );
    }
}
