//! Copies what classes trust to ConfigMaps in many namespaces, and to the `caBundle` of webhooks.
//!
//! It gets the bundles from the issuer, and can read no Secret. Only the Lease holder works.

mod classes;
mod injection;
mod metrics;
mod stores;

use std::process::ExitCode;

use clap::Parser;
use keyrail_bus::{Bus, BusFlags, Identity};
use keyrail_kube::event::Recorder;
use keyrail_lease::Election;
use keyrail_runtime::{Server, ServerFlags};

use crate::{classes::Classes, metrics::Metrics};

const COMPONENT: &str = "keyrail-trust-distributor";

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
    keyrail_runtime::run(flags.server.clone(), async |server| {
        serve(server, flags).await
    })
}

async fn serve(server: Server, flags: Flags) -> anyhow::Result<()> {
    let client = keyrail_kube::connect().await?;
    let recorder = Recorder::new(&client, COMPONENT);
    keyrail_kube::report_omissions(&server.metrics, recorder.clone());
    let bus = Bus::connect(Identity::TrustDistributor, flags.bus, &server).await?;
    let metrics = Metrics::new(&server.metrics);
    let election = Election::new(&server, client.clone(), "trust-distributor");
    server.readiness.require(election.reachable());
    election
        .lead(async || {
            let (classes, _term) = (Classes::default(), metrics.term());
            tokio::join!(
                classes.follow(&bus),
                stores::reconcile(&client, &classes, &metrics),
                injection::reconcile(&client, &recorder, &classes, &metrics),
            );
        })
        .await;
    Ok(())
}
