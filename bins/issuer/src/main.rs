//! Decides what a volume may contain, and signs. The Lease holder also keeps CAs and bus identities.

mod advice;
mod backend;
mod class;
mod classes;
mod desk;
mod domain;
mod fairness;
mod keeper;
mod order;
mod pods;
mod watches;

use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use futures::future::join;
use keyrail_bus::{Bus, BusFlags, Identity};
use keyrail_caller::Callers;
use keyrail_lease::Election;
use keyrail_runtime::{Server, ServerFlags};
use keyrail_volume::{ObjectName, address::ClusterDomain};

use crate::{backend::Backends, classes::Classes, desk::Desk, keeper::Keeper, pods::Pods};

#[derive(Parser)]
#[command(version, about)]
struct Flags {
    /// The cluster's DNS suffix [default: from /etc/resolv.conf, else cluster.local]
    #[arg(long, env = "KEYRAIL_CLUSTER_DOMAIN")]
    cluster_domain: Option<ClusterDomain>,

    /// The ServiceAccount, in Keyrail's namespace, whose tokens speak for nodes
    #[arg(long, env = "KEYRAIL_NODE_SERVICE_ACCOUNT", default_value = "csi-node", value_parser = ObjectName::typed)]
    node_service_account: ObjectName,

    #[command(flatten)]
    rates: desk::Rates,
    #[command(flatten)]
    keeper: keeper::KeeperFlags,
    #[command(flatten)]
    bus: BusFlags,
    #[command(flatten)]
    server: ServerFlags,
}

/// What every replica keeps in memory, and every part of it reads.
pub struct Knowledge {
    client: kube::Client,
    classes: Classes,
    pods: Arc<Pods>,
    backends: Backends,
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    keyrail_runtime::run(flags.server.clone(), async |server| {
        serve(server, flags).await
    })
}

async fn serve(server: Server, flags: Flags) -> anyhow::Result<()> {
    let client = keyrail_kube::connect().await?;
    let bus = Bus::connect(Identity::Issuer, flags.bus, &server).await?;
    server.readiness.require(bus.connected());
    let pods = Arc::new(Pods::start(&server, client.clone()));
    let (classes, backends) = (
        Classes::start(&server, client.clone()),
        Backends::start(&server, &client, &bus, pods.clone()),
    );
    let known = Arc::new(Knowledge {
        client: client.clone(),
        classes,
        pods,
        backends,
    });
    let callers = Callers::new(
        client.clone(),
        &server.namespace,
        &flags.node_service_account,
    );
    let domain = flags.cluster_domain.map_or_else(domain::detect, Ok)?;
    tracing::info!(%domain, "names end in the cluster's domain");
    let desk = Arc::new(Desk::start(
        &server,
        known.clone(),
        bus.clone(),
        callers,
        domain,
        &flags.rates,
    ));
    let (keeper, election) = (
        Keeper::new(&server, flags.keeper, known.clone()),
        Election::new(&server, client, "issuer"),
    );

    let (for_gate, for_provisioner) = (known.clone(), known.clone());
    let answering = async {
        tokio::try_join!(
            bus.serve_sealed(&server.stop, move |question| desk.clone().answer(question)),
            bus.serve(&server.stop, move |question| advice::can_serve(
                for_gate.clone(),
                question
            )),
            bus.serve(&server.stop, move |question| advice::which_nodes(
                for_provisioner.clone(),
                question
            )),
        )
    };
    let listening = join(
        advice::announce_changes(&known, &bus, &server.metrics),
        known.classes.hear_from_webhook(&bus),
    );
    let (answered, (), _) = tokio::join!(
        answering,
        election.lead(|| keeper.run()),
        server.stop.run_until_cancelled(listening)
    );
    Ok(answered.map(drop)?)
}
