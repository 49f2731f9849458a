//! Speaks CSI to one node's kubelet, makes private keys, and writes volumes.

mod annotations;
mod burst;
mod content;
mod events;
mod failure;
mod flags;
mod grpc;
mod head_start;
mod keys;
mod metrics;
mod node_name;
mod outside;
mod pods;
mod publish;
mod renewal;
mod request;
mod source;
mod store;
mod summary;
mod target;

use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use keyrail_bus::{Bus, Identity};
use keyrail_runtime::Server;

use crate::{
    events::Events, flags::Flags, head_start::HeadStart, keys::Keys, metrics::MountMetrics,
    pods::Pods, publish::Publisher, source::Source, store::Store,
};

fn main() -> ExitCode {
    let flags = Flags::parse();
    keyrail_runtime::run(flags.server.clone(), async |server| {
        serve(server, flags).await
    })
}

async fn serve(server: Server, flags: Flags) -> anyhow::Result<()> {
    let client = keyrail_kube::connect().await?;
    let naming = node_name::find(&server, &client, &flags);
    let Some(node) = server.stop.run_until_cancelled(naming).await.transpose()? else {
        return Ok(());
    };

    // Readiness leaves the bus out: a node still unmounts, and answers deleting Pods, without it.
    let bus = Bus::connect(Identity::CsiNode, flags.bus.clone(), &server).await?;
    let store = Arc::new(Store::open(&flags.kubelet_dir, flags.backing())?);
    server
        .readiness
        .check("volumes")
        .report(store.check_removable());
    summary::serve(&server, store.clone());
    let keys = Keys::start(flags.ready_keys.into(), &server.metrics)?;
    let source = Arc::new(Source::new(bus, flags.token_file.clone(), keys));
    let publisher = Arc::new(Publisher {
        pods: Pods::start(&server, client.clone(), &node),
        head_start: HeadStart::new(source.clone(), &server.metrics),
        source,
        events: Events::start(client.clone(), &node),
        metrics: MountMetrics::new(&server.metrics),
        store,
        stop: server.stop.clone(),
    });
    let outside = outside::Outside::start(&server, &client, &node, &flags, publisher.clone())?;
    let drivers = [grpc::Volumes::Issued(publisher.clone())]
        .into_iter()
        .chain(outside.clone().map(grpc::Volumes::Provided));
    let serving =
        drivers.map(|volumes| grpc::serve(&server, &flags.kubelet_dir, node.clone(), volumes));
    let renewer = renewal::Renewer::new(publisher.clone(), flags.check_every, &server.metrics);
    tokio::select! {
        served = futures::future::try_join_all(serving) => served.map(drop),
        () = outside::keep(outside, &client) => Ok(()),
        _ = futures::future::join(renewer.run(), publisher.source.pass_on_class_news()) => Ok(()),
        () = publisher.head_start.follow(&publisher.pods, flags.ready_keys > 0) => Ok(()),
        () = annotations::keep(&client, &publisher.pods, &publisher.store) => Ok(()),
    }
}
