//! Serves the SPIFFE Workload API and Envoy's SDS, on one socket for each volume of a Pod.
//!
//! The socket is in the Pod's own volume, so whoever can reach it is that Pod. `publish` makes the
//! volumes, and `volumes` keeps them. Each has an `identity`, which `renewal` keeps current and an
//! `endpoint` serves.

mod context;
mod directory;
mod endpoint;
mod identity;
mod limits;
mod publish;
mod renewal;
mod svid;
mod tokens;
mod trouble;
mod volumes;

use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use keyrail_api::socket;
use keyrail_bus::{Bus, BusFlags, Identity};
use keyrail_messages::follow::VolumeKind;
use keyrail_node::{
    context::{NodeFlags, Program},
    driver,
    issuer::IssuerClient,
    keys::Keys,
    plugin, reports,
};
use keyrail_runtime::{Server, ServerFlags};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::{
    context::{Context, Metrics},
    volumes::Volumes,
};

const PROGRAM: Program = Program {
    component: "keyrail-workload-api",
    metric_prefix: "socket_",
    keep: |pod| pod.facts_with_sockets().filter(|it| !it.sockets.is_empty()),
};

#[derive(Parser)]
#[command(version, about)]
struct Flags {
    #[command(flatten)]
    node: NodeFlags,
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
    allow_all_open_files()?;
    let client = keyrail_kube::connect().await?;
    let bus = Bus::connect(Identity::WorkloadApi, flags.bus, &server).await?;
    let starting =
        keyrail_node::context::Context::start(&server, PROGRAM, &flags.node, client, bus);
    let Some(node) = starting.await? else {
        return Ok(());
    };
    let context = Arc::new(Context {
        node: node.clone(),
        issuer: IssuerClient::new(
            node.bus.clone(),
            node.limits.clone(),
            node.token.clone(),
            Keys::start(0, &server.metrics)?,
        ),
        limits: Default::default(),
        bundles: Default::default(),
        metrics: Metrics::new(&server.metrics),
    });
    let volumes = Arc::new(Volumes::new(context.clone()));
    volumes.add_pages(&server.pages);

    let services = driver::routes(node.clone(), volumes.clone());
    let background = async {
        tokio::join!(
            context
                .issuer
                .follow_classes(VolumeKind::Socket, renewal::CHECK_EVERY),
            volumes.clone().adopt(),
            trouble::watch(&context, &volumes, &server.metrics),
            reports::answer_requests(&node.client, &node.pods, socket::REPORT_ANNOTATION, |pod| {
                volumes.reports(pod)
            }),
        )
    };
    tokio::select! {
        served = plugin::serve(&server, &node.kubelet, socket::DRIVER, services) => Ok(served?),
        // This never ends.
        _ = background => Ok(()),
    }
}

/// Each socket and connection takes one, and containerd 2 starts a process with room for 1,024.
fn allow_all_open_files() -> std::io::Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}
