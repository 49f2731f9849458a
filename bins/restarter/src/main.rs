//! Evicts Pods by their restart times, one of a workload at a time.
//!
//! It reads no Secret, is not on the bus, and never edits a Pod template.

mod controller;
mod eviction;
mod owners;
mod plan;
mod pods;
mod workloads;

use std::process::ExitCode;

use clap::Parser;
use keyrail_kube::event::Reporter;
use keyrail_lease::Election;
use keyrail_runtime::{Server, ServerFlags};

use crate::{controller::Restarter, workloads::Workloads};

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
    let reporter = Reporter::new(&client, "keyrail-restarter");
    keyrail_kube::report_omissions(&server.metrics, reporter.clone());
    let restarter = Restarter::new(
        Workloads::watch(&server, &client),
        reporter,
        &server.metrics,
    );
    let election = Election::new(&server, client, "restarter");
    server.readiness.require(election.reachable());
    election.lead(|| restarter.run()).await;
    Ok(())
}
