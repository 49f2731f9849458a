//! Serves the SPIFFE Workload API and Envoy's SDS, on one socket for each volume of a Pod.
//!
//! The socket is in the Pod's own volume, so whoever can reach it is that Pod. `csi` makes the
//! volumes, and `volumes` keeps them. Each has an `identity`, which `renewal` keeps current and an
//! `endpoint` serves.

mod context;
mod csi;
mod directory;
mod endpoint;
mod identity;
mod limits;
mod renewal;
mod svid;
mod tokens;
mod trouble;
mod volumes;

use std::{path::PathBuf, process::ExitCode, sync::Arc};

use clap::Parser;
use keyrail_api::{pod::PodView, socket};
use keyrail_bus::{Bus, BusFlags, Identity};
use keyrail_kube::event::Reporter;
use keyrail_node::{
    events::Events,
    issuer::IssuerClient,
    keys::Keys,
    kubelet::KubeletDir,
    node_name::{self, NodeNameFlags},
    plugin,
    pods::Pods,
    reports,
    rounds::Rounds,
    token::TokenFile,
};
use keyrail_runtime::{Server, ServerFlags};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::{
    context::{Context, Metrics},
    volumes::Volumes,
};

#[derive(Parser)]
#[command(version, about)]
struct Flags {
    #[command(flatten)]
    node_name: NodeNameFlags,

    /// The kubelet's root directory, which must have the same path here as on the host
    #[arg(long, env = "KEYRAIL_KUBELET_DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: KubeletDir,

    /// The ServiceAccount token that proves this node's name to the issuer
    #[arg(
        long,
        env = "KEYRAIL_TOKEN_FILE",
        default_value = "/var/run/keyrail/token/token"
    )]
    token_file: PathBuf,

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
    let naming = node_name::find(&server, &client, &flags.node_name);
    let Some(node) = server.stop.run_until_cancelled(naming).await.transpose()? else {
        return Ok(());
    };
    let reporter = Reporter {
        client: client.clone(),
        component: "keyrail-workload-api",
        node: Some(node.to_string()),
    };
    keyrail_kube::report_omissions(&server.metrics, reporter.clone());
    // Readiness leaves the bus out: without it, a node still serves what it has, and unmounts.
    let bus = Bus::connect(Identity::WorkloadApi, flags.bus, &server).await?;
    let node_limits = Arc::<keyrail_node::limits::Limits>::default();
    let (token, keys) = (
        TokenFile(flags.token_file),
        Keys::start(0, &server.metrics)?,
    );
    let with_sockets = |pod: &PodView| pod.facts_with_sockets().filter(|it| !it.sockets.is_empty());
    let context = Arc::new(Context {
        pods: Pods::keeping(with_sockets, &server, client.clone(), &node),
        node,
        issuer: IssuerClient::new(bus.clone(), node_limits.clone(), token, keys),
        rounds: Rounds::new(renewal::CHECK_EVERY, fastrand::f64()),
        bus,
        node_limits,
        limits: Default::default(),
        bundles: Default::default(),
        events: Events::new(reporter),
        metrics: Metrics::new(&server.metrics),
        stop: server.stop.clone(),
    });
    let volumes = Arc::new(Volumes::new(context.clone(), flags.kubelet_dir.clone()));
    volumes.add_pages(&server.pages);

    let services = csi::routes(context.clone(), volumes.clone());
    let background = async {
        tokio::join!(
            context.issuer.follow_class_changes(),
            context.rounds.follow(context.issuer.class_changes()),
            volumes.clone().adopt(),
            trouble::watch(&context, &volumes, &server.metrics),
            reports::answer_requests(&client, &context.pods, socket::REPORT_ANNOTATION, |pod| {
                volumes.reports(pod)
            }),
        )
    };
    tokio::select! {
        served = plugin::serve(&server, &flags.kubelet_dir, socket::DRIVER, services) => Ok(served?),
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
