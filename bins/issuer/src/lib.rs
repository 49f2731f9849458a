//! Decides what a volume may contain, and signs.
//!
//! `front` has the ways to ask, `backend` the ways to make, and `controllers` the Lease holder's
//! work.

// The simulation runs this crate, so it reads the time from `keyrail_runtime::clock`.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod access;
mod audit;
mod backend;
mod bundle_endpoint;
mod certificates_api;
mod class;
mod classes;
mod cluster_bundles;
mod context;
mod controllers;
mod digest;
mod discovery;
mod domain;
mod front;
mod https;
mod listed;
mod namespaces;
mod notifications;
mod pods;
mod rate_limit;
mod requesters;
mod signal;
mod signer_health;
mod tracker;
mod watches;

use std::{io::Write, sync::Arc};

use clap::Parser;
use futures::future::{join, join3, join5};
use keyrail_bus::{Bus, BusFlags};
use keyrail_lease::Election;
use keyrail_runtime::{Server, ServerFlags};
use keyrail_volume::{ObjectName, address::ClusterDomain};
use kube::Client;

use crate::{
    access::{Namespaces, SecretAccess},
    audit::Audit,
    backend::auto_tls::vault::{TokenFlags, Tokens, keeper},
    context::Context,
    controllers::ControllerFlags,
    front::{Front, SvidFlags},
};

const COMPONENT: &str = "keyrail-issuer";

#[derive(Parser)]
#[command(version, about)]
pub struct Flags {
    /// The cluster's DNS suffix [default: from /etc/resolv.conf, else cluster.local]
    #[arg(long, env = "KEYRAIL_CLUSTER_DOMAIN")]
    cluster_domain: Option<ClusterDomain>,

    /// The ServiceAccount, in Keyrail's namespace, whose tokens speak for nodes
    #[arg(long, env = "KEYRAIL_NODE_SERVICE_ACCOUNT", default_value = "csi-node", value_parser = ObjectName::typed)]
    node_service_account: ObjectName,

    /// Use Secrets only in these namespaces and in Keyrail's own, as with the component
    /// `confined-issuer` [default: all]
    #[arg(long, env = "KEYRAIL_SECRET_NAMESPACES", value_name = "NAME,...")]
    secret_namespaces: Option<Namespaces>,

    #[command(flatten)]
    vault: TokenFlags,
    #[command(flatten)]
    rates: rate_limit::Rates,
    #[command(flatten)]
    controllers: ControllerFlags,
    #[command(flatten)]
    svids: SvidFlags,
    #[command(flatten)]
    discovery: discovery::DiscoveryFlags,
    #[command(flatten)]
    pub bus: BusFlags,
    #[command(flatten)]
    pub server: ServerFlags,
}

/// Runs until `server` is told to stop. Audit records go to `audit`.
pub async fn serve(
    server: Server,
    flags: Flags,
    client: Client,
    bus: Bus,
    audit: impl Write + Send + 'static,
) -> anyhow::Result<()> {
    server.readiness.require(bus.connected());
    let context = Arc::new(Context::start(
        &server,
        &bus,
        client.clone(),
        Audit::new(Box::new(audit)),
        &flags.rates,
        SecretAccess::new(flags.secret_namespaces.as_ref(), &server.namespace),
        (flags.svids.spiffe_class.clone(), &flags.discovery),
    ));
    let domain = flags.cluster_domain.map_or_else(domain::detect, Ok)?;
    tracing::info!(%domain, "names end in the cluster's domain");
    discovery::start(context.clone(), &flags.discovery).await?;
    bundle_endpoint::start(context.clone(), flags.discovery.bundle_address).await?;
    let front = Front::start(
        &server,
        context.clone(),
        bus.clone(),
        &flags.node_service_account,
        &flags.svids,
        &flags.rates,
        domain,
    );
    let (signer, request_signer) = (front.signer.clone(), front.request_signer.clone());
    let vault_tokens = Tokens::new(&client, &server.namespace, flags.vault);
    let election = Election::new(&server, client, "issuer");

    // A task of its own, so that the controllers' work never holds up a question.
    let answering = tokio::spawn(front.serve(server.stop.clone()));
    let leading = election.lead(async || {
        let controllers = controllers::run(&context, &server.namespace, &flags.controllers);
        join3(controllers, signer.run(), request_signer.run()).await;
    });
    let following = join5(
        join(
            context
                .certificates_api
                .discover(&context.client, &context.inputs_changed),
            cluster_bundles::follow(&context),
        ),
        tracker::run(&context, &bus, &server.metrics),
        notifications::send(&context, &bus),
        context.classes.follow_webhook(&bus),
        keeper::run(&context, &vault_tokens, &server.metrics),
    );
    let (answered, (), _) = tokio::join!(
        answering,
        leading,
        server.stop.run_until_cancelled(following)
    );
    answered?
}
