//! Speaks CSI to one node's kubelet, makes private keys, and writes volumes.
//!
//! It serves two drivers: `issued` for content from the issuer, and optionally `secrets_store` for
//! content from provider plugins. Both write their files with `volumes`.

// The simulation runs this crate, so it reads the time from `keyrail_runtime::clock`.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod annotations;
mod disk;
mod driver;
mod flags;
mod issued;
mod reload;
mod secrets_store;
mod volumes;

use std::sync::Arc;

use futures::future::{join, join_all, try_join_all};
use keyrail_api::pod::PodView;
use keyrail_bus::Bus;
use keyrail_fair::Budget;
use keyrail_node::{
    context::{Context, Program},
    driver::{Driver, routes},
    plugin::ServeError,
};
use keyrail_runtime::Server;
use kube::Client;
use tonic::service::Routes;

pub use crate::flags::Flags;
use crate::{reload::Reloader, secrets_store::SecretsStore};

const PROGRAM: Program = Program {
    component: "keyrail-csi-node",
    metric_prefix: "",
    keep: PodView::facts_with_outside,
};

/// Runs until `server` is told to stop. `listen` serves one driver's CSI services to the kubelet.
pub async fn serve(
    server: &Server,
    flags: &Flags,
    client: Client,
    bus: Bus,
    listen: impl AsyncFn(&str, Routes) -> Result<(), ServeError>,
) -> anyhow::Result<()> {
    let Some(context) = Context::start(server, PROGRAM, &flags.node, client, bus).await? else {
        return Ok(());
    };
    let budget = Budget::new(flags.volume_budget);
    let (issued, renewing) = issued::start(server, flags, context.clone(), &budget)?;
    let secrets_store = SecretsStore::start(server, flags, context.clone(), &budget)?;
    let mut volumes = vec![issued.volumes.clone()];
    let mut drivers: Vec<Arc<dyn Driver>> = vec![issued];
    if let Some(driver) = &secrets_store {
        volumes.push(driver.volumes.clone());
        drivers.push(driver.clone());
    }

    let serving = drivers
        .into_iter()
        .map(|driver| listen(driver.info().name, routes(context.clone(), driver)));
    let reconciling = volumes
        .iter()
        .map(|volumes| disk::retry_records(volumes, &context.events));
    let reloader = Reloader::new(context.clone(), &server.metrics);
    let reloading = volumes
        .iter()
        .filter(|_| flags.reload)
        .map(|volumes| reloader.run(volumes));
    let reporting = secrets_store.iter().map(|driver| {
        join(
            secrets_store::report_coverage(driver),
            annotations::reconcile(&context, &driver.volumes, None),
        )
    });
    tokio::select! {
        served = try_join_all(serving) => Ok(served.map(drop)?),
        // These never end.
        _ = async { tokio::join!(renewing, join_all(reconciling), join_all(reloading), join_all(reporting)) } => Ok(()),
    }
}
