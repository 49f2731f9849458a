//! Writes what nodes may not for volumes from outside stores. The Lease holder also looks after the nodes' coverage.

mod coverage;
mod desk;
mod secret;
mod status;
mod taint;
mod tls;

use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use keyrail_api::{
    pod::{PodFacts, PodView},
    store::{Class, SecretProviderClass, find_class},
};
use keyrail_bus::{Bus, BusFlags, Identity};
use keyrail_caller::Callers;
use keyrail_kube::{Key, Mirror};
use keyrail_lease::Election;
use keyrail_runtime::{Server, ServerFlags};
use keyrail_volume::{Notice, ObjectName};
use kube::{Api, Client, runtime::watcher::Config};

use crate::{coverage::Coverage, desk::Desk};

#[derive(Parser)]
#[command(version, about)]
struct Flags {
    /// The ServiceAccount, in Keyrail's namespace, whose tokens speak for nodes
    #[arg(long, env = "KEYRAIL_NODE_SERVICE_ACCOUNT", default_value = "csi-node", value_parser = ObjectName::typed)]
    node_service_account: ObjectName,

    #[command(flatten)]
    bus: BusFlags,
    #[command(flatten)]
    server: ServerFlags,
}

/// What every replica keeps in memory.
pub struct Knowledge {
    client: Client,
    /// Only those with volumes from outside stores.
    pods: Mirror<PodFacts>,
    classes: Mirror<Result<Arc<Class>, Notice>>,
}

impl Knowledge {
    fn start(server: &Server, client: Client) -> Self {
        let (pods, classes) = (
            Api::<PodView>::all(client.clone()),
            Api::<SecretProviderClass>::all(client.clone()),
        );
        let pods = Mirror::start("Pods", pods, Config::default(), |pod| {
            pod.facts_with_outside().filter(|pod| pod.outside.is_some())
        });
        let classes = Mirror::start("SecretProviderClasses", classes, Config::default(), |it| {
            Some(Class::parse(&it))
        });
        server.readiness.require(pods.loaded());
        server.readiness.require(classes.loaded());
        Self {
            client,
            pods,
            classes,
        }
    }

    fn class(&self, namespace: &ObjectName, name: &ObjectName) -> Result<Arc<Class>, Notice> {
        find_class(
            name,
            self.classes.get(&Key::new(namespace, name)).as_deref(),
        )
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
    let bus = Bus::connect(Identity::StoreSync, flags.bus, &server).await?;
    server.readiness.require(bus.connected());
    let known = Arc::new(Knowledge::start(&server, client.clone()));
    let callers = Callers::new(
        client.clone(),
        &server.namespace,
        &flags.node_service_account,
    );
    let desk = Arc::new(Desk::new(&server, known.clone(), callers));
    let coverage = Coverage::start(&server, known.clone());
    let election = Election::new(&server, client.clone(), "store-sync");

    let answering = async {
        // Before that, a class that exists would be called missing.
        server
            .stop
            .run_until_cancelled(known.classes.until_loaded())
            .await;
        bus.serve_sealed(&server.stop, move |question| desk.clone().answer(question))
            .await
    };
    let leading = election.lead(async || {
        tokio::join!(
            coverage.warn(),
            taint::lift(&client, &coverage.nodes, &coverage.drivers)
        );
    });
    let (answered, (), _) = tokio::join!(
        answering,
        leading,
        server.stop.run_until_cancelled(coverage.listen(&bus))
    );
    Ok(answered?)
}
