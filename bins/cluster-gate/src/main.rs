//! Holds back a cluster or workload until what it needs exists.
//!
//! Every replica answers admission calls from its own caches. The Lease holder also registers the
//! webhooks and runs the controller, which reports on held objects and releases them. With
//! `--roll-on-change` it rolls workloads whose Secrets or ConfigMaps have changed.

mod admission;
mod classes;
mod configurations;
mod controller;
mod gate;
mod inventory;
mod jobs;
mod kinds;
mod metrics;
mod outbox;
mod owners;
mod pods;
mod policy;
mod postgres;
mod reachability;
mod registration;
mod release;
mod rolls;
mod status;
mod subject;
mod tokens;
mod verdict;

use std::{process::ExitCode, sync::Arc};

use clap::{Parser, Subcommand};
use keyrail_bus::{Bus, BusFlags, Identity};
use keyrail_kube::event::Recorder;
use keyrail_lease::Election;
use keyrail_runtime::{Server, ServerFlags};
use keyrail_webhook::{Webhook, WebhookFlags};

use crate::{
    gate::{Gate, GateFlags},
    registration::Registrar,
    rolls::{RollFlags, Rolls},
};

const NAME: &str = "cluster-gate";

#[derive(Parser)]
#[command(version, about, args_conflicts_with_subcommands = true)]
struct Flags {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    gate: GateFlags,
    #[command(flatten)]
    rolls: RollFlags,
    #[command(flatten)]
    webhook: WebhookFlags,
    #[command(flatten)]
    bus: BusFlags,
    #[command(flatten)]
    server: ServerFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Releases every held Pod and postgresql, whatever it lacks. It uses KUBECONFIG, and needs no
    /// running gate
    Release(release::ReleaseFlags),
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    match &flags.command {
        Some(Command::Release(release)) => release::run(release),
        None => keyrail_runtime::run(flags.server.clone(), async |server| {
            serve(server, flags).await
        }),
    }
}

async fn serve(server: Server, flags: Flags) -> anyhow::Result<()> {
    let client = keyrail_kube::connect().await?;
    let recorder = Recorder::new(&client, NAME);
    keyrail_kube::report_omissions(&server.metrics, recorder.clone());
    let rolls = Rolls::new(&server, client.clone(), recorder.clone(), flags.rolls);
    let port = flags.webhook.port();
    let webhook = Webhook::start(&server, client.clone(), NAME, flags.webhook);
    let bus = Bus::connect(Identity::ClusterGate, flags.bus, &server).await?;
    let gate = Arc::new(Gate::start(
        &server,
        client.clone(),
        recorder,
        bus,
        flags.gate,
        port,
    ));
    let election = Election::new(&server, client, NAME);
    let lead = election.lead(async || {
        let registrar = Registrar::new(&gate);
        let certificate =
            webhook.keep_certificate(async |bundle| Ok(registrar.register(bundle).await));
        tokio::join!(certificate, controller::run(&gate, &registrar), rolls.run());
    });
    let serving = async {
        tokio::select! {
            served = webhook.serve(admission::routes(gate.clone())) => served,
            () = gate.tokens.run(|| gate.configurations.tokens()) => Ok(()),
            () = gate.outbox.deliver(&gate.writer) => Ok(()),
        }
    };
    tokio::try_join!(serving, async {
        lead.await;
        Ok(())
    })?;
    Ok(())
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(2026),
        failure_persistence: None,
        ..Default::default()
    }
}
