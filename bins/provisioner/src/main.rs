//! Binds ephemeral claims to PersistentVolumes, and removes those again.
//!
//! It does not validate a claim's options. The mount does, because it can report errors on the Pod.

mod claims;
mod placement;
mod volumes;

use std::process::ExitCode;

use clap::Parser;
use keyrail_bus::{Bus, BusFlags, Identity};
use keyrail_kube::event::Reporter;
use keyrail_lease::Election;
use keyrail_runtime::{Server, ServerFlags};

#[derive(Parser)]
#[command(version, about)]
struct Flags {
    #[command(flatten)]
    bus: BusFlags,
    #[command(flatten)]
    server: ServerFlags,
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    keyrail_runtime::run(flags.server, async |server| serve(server, flags.bus).await)
}

async fn serve(server: Server, bus: BusFlags) -> anyhow::Result<()> {
    let client = keyrail_kube::connect().await?;
    keyrail_kube::report_omissions(&server.metrics, Reporter::new(&client, claims::COMPONENT));
    let bus = Bus::connect(Identity::Provisioner, bus, &server).await?;
    let binder = claims::Binder::start(
        &server,
        client.clone(),
        placement::Placer::start(&server, client.clone(), bus),
    );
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
