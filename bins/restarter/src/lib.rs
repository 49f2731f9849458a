//! Evicts Pods by their restart times, one of a workload at a time.
//!
//! It reads no Secret, is not on the bus, and never writes a workload.

// The simulation runs this crate, so it reads the time from `keyrail_runtime::clock`.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod controller;
mod eviction;
mod owners;
mod plan;
mod pods;
mod surge;
mod workloads;

use clap::Parser;
use keyrail_kube::event::Recorder;
use keyrail_lease::Election;
use keyrail_runtime::{Server, ServerFlags};
use kube::Client;

use crate::{controller::Restarter, workloads::Workloads};

#[derive(Parser)]
#[command(version, about)]
pub struct Flags {
    #[command(flatten)]
    pub server: ServerFlags,
}

/// Runs until `server` is told to stop.
pub async fn serve(server: Server, client: Client) {
    let recorder = Recorder::new(&client, "keyrail-restarter");
    keyrail_kube::report_omissions(&server.metrics, recorder.clone());
    let restarter = Restarter::new(
        Workloads::watch(&server, &client),
        client.clone(),
        recorder,
        &server.metrics,
    );
    let election = Election::new(&server, client, "restarter");
    server.readiness.require(election.reachable());
    election.lead(|| restarter.run()).await;
}
