//! Binds ephemeral claims to PersistentVolumes, and removes those again. It also lifts the start-up
//! taints of nodes.
//!
//! It does not validate a claim's options. The mount does, because it can report errors on the Pod.

mod claims;
mod placement;
mod taints;
mod volumes;

use std::process::ExitCode;

use clap::{Parser, builder::BoolishValueParser};
use keyrail_bus::{Bus, BusFlags, Identity};
use keyrail_kube::event::Recorder;
use keyrail_lease::Election;
use keyrail_runtime::{Server, ServerFlags};

#[derive(Parser)]
#[command(version, about)]
struct Flags {
    /// Keep a node's start-up taints until it also has the driver secrets-store.csi.k8s.io
    #[arg(long, env = "KEYRAIL_SECRETS_STORE", value_parser = BoolishValueParser::new())]
    secrets_store: bool,

    #[command(flatten)]
    bus: BusFlags,
    #[command(flatten)]
    server: ServerFlags,
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    keyrail_runtime::run(flags.server.clone(), async |server| {
        serve(server, flags).await
    })
}

async fn serve(server: Server, flags: Flags) -> anyhow::Result<()> {
    let client = keyrail_kube::connect().await?;
    let recorder = Recorder::new(&client, claims::COMPONENT);
    keyrail_kube::report_omissions(&server.metrics, recorder.clone());
    let bus = Bus::connect(Identity::Provisioner, flags.bus, &server).await?;
    let binder = claims::Binder::start(
        &server,
        client.clone(),
        recorder,
        placement::Placer::start(&server, client.clone(), bus),
    );
    let reclaimer = volumes::Reclaimer::start(&server, client.clone());
    let election = Election::new(&server, client.clone(), "provisioner");
    server.readiness.require(election.reachable());
    election
        .lead(async || {
            tokio::join!(
                binder.run(),
                reclaimer.run(),
                taints::lift(&client, flags.secrets_store)
            );
        })
        .await;
    Ok(())
}
