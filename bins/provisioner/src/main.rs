//! Binds ephemeral claims to PersistentVolumes, and removes those again.
//!
//! It does not judge a claim's options. The mount does, where a fault can be shown on the Pod.

mod claims;
mod volumes;

use std::process::ExitCode;

use clap::Parser;
use keyrail_lease::Election;
use keyrail_runtime::{Server, ServerFlags};

#[derive(Parser)]
#[command(version, about)]
struct Flags {
    #[command(flatten)]
    server: ServerFlags,
}

fn main() -> ExitCode {
    keyrail_runtime::run(Flags::parse().server, serve)
}

async fn serve(server: Server) -> anyhow::Result<()> {
    let client = keyrail_kube::connect().await?;
    let binder = claims::Binder::start(&server, client.clone());
    let reclaimer = volumes::Reclaimer::start(&server, client.clone());
    let election = Election::new(&server, client, "provisioner");
    server.readiness.require(election.reachable());
    election
        .lead(async || {
            tokio::join!(binder.run(), reclaimer.run());
        })
        .await;
    Ok(())
}
