//! Writes the synced Secrets and status objects of Secrets Store volumes, which nodes have no right
//! to write. The Lease holder also keeps the Secrets of SecretSyncs, and warns Pods whose node lacks a
//! driver or provider.

mod coverage;
mod handler;
mod limits;
mod secret;
mod status;
mod syncs;
mod tls;

use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use futures::future::OptionFuture;
use keyrail_api::{
    pod::{PodFacts, PodView},
    secrets_store::Classes,
};
use keyrail_bus::{Bus, BusFlags, Identity};
use keyrail_caller::Callers;
use keyrail_kube::{Quota, event::Recorder};
use keyrail_lease::Election;
use keyrail_pods::{PodCache, Scope};
use keyrail_runtime::{Server, ServerFlags};
use keyrail_volume::ObjectName;
use kube::Client;

use crate::{
    coverage::Coverage,
    handler::SyncHandler,
    syncs::{SyncFlags, Syncs},
};

const COMPONENT: &str = "keyrail-store-sync";
/// Room for about 20,000 Pods.
const POD_QUOTA: Quota<PodFacts> = Quota {
    mib_per_namespace: 48,
    weigh: PodFacts::weight,
};

#[derive(Parser)]
#[command(version, about)]
struct Flags {
    /// The ServiceAccount, in Keyrail's namespace, whose tokens speak for nodes
    #[arg(long, env = "KEYRAIL_NODE_SERVICE_ACCOUNT", default_value = "csi-node", value_parser = ObjectName::typed)]
    node_service_account: ObjectName,

    #[command(flatten)]
    syncs: SyncFlags,
    #[command(flatten)]
    bus: BusFlags,
    #[command(flatten)]
    server: ServerFlags,
}

/// What every replica keeps in memory.
pub struct Caches {
    client: Client,
    /// Only Pods with Secrets Store volumes.
    pods: PodCache,
    classes: Classes,
}

impl Caches {
    fn start(server: &Server, client: Client) -> Self {
        let pods = PodCache::start(
            server,
            client.clone(),
            Scope::All,
            POD_QUOTA,
            PodView::facts_with_outside,
            |pod| pod.outside.is_some().then_some(pod),
        );
        let classes = Classes::start(client.clone());
        server.readiness.require(classes.loaded());
        Self {
            client,
            pods,
            classes,
        }
    }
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
    let bus = Bus::connect(Identity::StoreSync, flags.bus, &server).await?;
    server.readiness.require(bus.connected());
    let caches = Arc::new(Caches::start(&server, client.clone()));
    let callers = Callers::new(
        client.clone(),
        &server.namespace,
        &flags.node_service_account,
    );
    let handler = Arc::new(SyncHandler::new(&server, caches.clone(), callers));
    let coverage = Coverage::start(&server, caches.clone());
    let syncs = Syncs::new(&server, caches.clone(), flags.syncs);
    let election = Election::new(&server, client, "store-sync");

    let answering = async {
        // Wait for the cache, or a class that exists would be reported as missing.
        server
            .stop
            .run_until_cancelled(caches.classes.until_loaded())
            .await;
        bus.serve_sealed(&server.stop, move |request| handler.clone().handle(request))
            .await
    };
    let leading = election.lead(async || {
        tokio::join!(
            coverage.warn(&recorder),
            OptionFuture::from(syncs.as_ref().map(Syncs::run))
        );
    });
    let (answered, (), _) = tokio::join!(
        answering,
        leading,
        server.stop.run_until_cancelled(coverage.listen(&bus))
    );
    Ok(answered?)
}
