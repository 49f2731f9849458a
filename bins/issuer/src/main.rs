//! Decides what a volume may contain, and signs. The Lease holder also keeps CAs and bus identities.

mod authorities;
mod caller;
mod class;
mod classes;
mod desk;
mod domain;
mod keeper;
mod pods;
mod signing;

use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use futures::future::join;
use keyrail_bus::{Bus, BusFlags, Identity};
use keyrail_lease::Election;
use keyrail_runtime::{Server, ServerFlags};
use keyrail_volume::{ObjectName, address::ClusterDomain};

use crate::{authorities::Authorities, caller::Callers, classes::Classes, desk::Desk, keeper::Keeper};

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
    keeper: keeper::KeeperFlags,
    #[command(flatten)]
    bus: BusFlags,
    #[command(flatten)]
    server: ServerFlags,
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    keyrail_runtime::run(flags.server.clone(), async |server| serve(server, flags).await)
}

async fn serve(server: Server, flags: Flags) -> anyhow::Result<()> {
    let client = keyrail_kube::connect().await?;
    let bus = Bus::connect(Identity::Issuer, flags.bus, &server.namespace).await?;
    server.readiness.require(bus.connected());
    let classes = Arc::new(Classes::start(&server, client.clone()));
    let authorities = Arc::new(Authorities::new(client.clone()));
    let callers = Callers::new(client.clone(), &server.namespace, &flags.node_service_account);
    let domain = flags.cluster_domain.map_or_else(domain::detect, Ok)?;
    tracing::info!(%domain, "names end in the cluster's domain");
    let desk = Arc::new(Desk::start(
        &server,
        client.clone(),
        bus.clone(),
        callers,
        classes.clone(),
        authorities.clone(),
        domain,
    ));

    let keeper = Keeper::new(&server, client.clone(), flags.keeper, classes.clone(), authorities.clone());
    let election = Election::new(&server, client, "issuer");
    let (served, (), _) = tokio::join!(
        bus.serve_sealed(&server.stop, move |question| desk.clone().answer(question)),
        election.lead(|| keeper.run()),
        server.stop.run_until_cancelled(join(authorities.follow(&classes), classes.hear_from_webhook(&bus))),
    );
    Ok(served?)
}
