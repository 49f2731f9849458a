//! Resolves a Pod's listener volumes to the addresses at which the Pod can be reached.

mod listeners;
mod pod_addresses;
mod resolver;

use std::{future::ready, process::ExitCode, sync::Arc};

use clap::Parser;
use keyrail_bus::{Bus, BusFlags, Identity};
use keyrail_kube::event::Recorder;
use keyrail_messages::listeners::{AreListenersReady, Present, Resolved, WhichAddresses};
use keyrail_runtime::{Server, ServerFlags};
use resolver::Resolver;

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
    keyrail_runtime::run(flags.server, async |server| serve(server, flags.bus).await)
}

async fn serve(server: Server, bus: BusFlags) -> anyhow::Result<()> {
    let client = keyrail_kube::connect().await?;
    keyrail_kube::report_omissions(
        &server.metrics,
        Recorder::new(&client, "keyrail-listener-resolver"),
    );
    let bus = Bus::connect(Identity::ListenerResolver, bus, &server).await?;
    server.readiness.require(bus.connected());
    let resolver = Arc::new(Resolver::start(&server, client));

    let (for_nodes, for_issuer) = (resolver.clone(), resolver.clone());
    tokio::try_join!(
        bus.serve(&server.stop, move |AreListenersReady(request)| ready(
            for_nodes.resolve(&request).map(|_| Present {}).into()
        )),
        bus.serve(&server.stop, move |WhichAddresses(request)| {
            ready(
                for_issuer
                    .resolve(&request)
                    .map(|addresses| Resolved { addresses })
                    .into(),
            )
        }),
        async {
            Ok(server
                .stop
                .run_until_cancelled(resolver.announce_changes(&bus))
                .await)
        },
    )?;
    Ok(())
}
