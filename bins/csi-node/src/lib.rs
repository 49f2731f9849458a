//! Speaks CSI to one node's kubelet, makes private keys, and writes volumes.
//!
//! It serves two drivers: `issued` for content from the issuer, and optionally `secrets_store` for
//! content from provider plugins. Both hold the kubelet's calls with `call`, and write files with
//! `volumes`.

// The simulation runs this crate, so it reads the time from `keyrail_runtime::clock`.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod annotations;
mod call;
mod context;
mod disk;
mod driver;
mod failure;
mod flags;
mod grpc;
mod issued;
mod metrics;
mod reload;
mod request;
mod secrets_store;
mod volumes;

use std::sync::Arc;

use futures::future::{join, join_all, try_join_all};
use keyrail_bus::Bus;
use keyrail_fair::Budget;
use keyrail_kube::event::Reporter;
use keyrail_node::{events::Events, node_name, plugin::ServeError, pods::Pods, token::TokenFile};
use keyrail_runtime::Server;
use kube::Client;
use tonic::service::Routes;

pub use crate::flags::Flags;
use crate::{
    context::Context, driver::Driver, metrics::MountMetrics, reload::Reloader,
    secrets_store::SecretsStore,
};

/// Runs until `server` is told to stop. `listen` serves one driver's CSI services to the kubelet.
pub async fn serve(
    server: &Server,
    flags: &Flags,
    client: Client,
    bus: Bus,
    listen: impl AsyncFn(&str, Routes) -> Result<(), ServeError>,
) -> anyhow::Result<()> {
    let naming = node_name::find(server, &client, &flags.node_name);
    let Some(node) = server.stop.run_until_cancelled(naming).await.transpose()? else {
        return Ok(());
    };

    let reporter = Reporter {
        client: client.clone(),
        component: "keyrail-csi-node",
        node: Some(node.to_string()),
    };
    keyrail_kube::report_omissions(&server.metrics, reporter.clone());
    // Readiness leaves the bus out: a node still unmounts, and answers deleting Pods, without it.
    let context = Arc::new(Context {
        pods: Pods::start(server, client.clone(), &node),
        node,
        client,
        bus,
        token: TokenFile(flags.token_file.clone()),
        limits: Arc::default(),
        events: Events::new(reporter),
        metrics: MountMetrics::new(&server.metrics),
        sends_signals: flags.reload,
        stop: server.stop.clone(),
    });

    let budget = Budget::new(flags.volume_budget);
    let (issued, renewing) = issued::start(server, flags, context.clone(), &budget)?;
    let secrets_store = SecretsStore::start(server, flags, context.clone(), &budget)?;
    let mut drivers: Vec<Arc<dyn Driver>> = vec![issued];
    drivers.extend(secrets_store.clone().map(|driver| driver as _));

    let serving = drivers.iter().map(|driver| {
        let services = grpc::routes(context.clone(), flags.kubelet_dir.clone(), driver.clone());
        listen(driver.name(), services)
    });
    let reconciling = drivers.iter().map(|driver| {
        join(
            annotations::reconcile(&context, driver.volumes()),
            disk::retry_records(driver.volumes(), &context.events),
        )
    });
    let reloader = Reloader::new(context.clone(), &server.metrics);
    let reloading = drivers
        .iter()
        .filter(|_| flags.reload)
        .map(|driver| reloader.run(driver.volumes()));
    let reporting = secrets_store
        .iter()
        .map(|driver| secrets_store::report_coverage(driver));
    tokio::select! {
        served = try_join_all(serving) => Ok(served.map(drop)?),
        // These never end.
        _ = async { tokio::join!(renewing, join_all(reconciling), join_all(reloading), join_all(reporting)) } => Ok(()),
    }
}
