//! An authorization webhook that confines a csi-node's reads of Pods to its own node, which RBAC
//! cannot.
//!
//! It never allows anything. What it does not deny is left to RBAC.

mod rule;

use std::{net::SocketAddr, process::ExitCode};

use anyhow::Context;
use axum::{Json, Router, routing::post};
use clap::Parser;
use k8s_openapi::api::{authorization::v1::SubjectAccessReview, core::v1::Pod};
use keyrail_kube::call;
use keyrail_runtime::{Server, ServerFlags};
use keyrail_volume::ObjectName;
use kube::{Api, Client, api::ListParams};
use prometheus_client::metrics::counter::Counter;
use rule::Decision;
use serde_json::json;

#[derive(Parser)]
#[command(version, about)]
struct Flags {
    /// Where the API server calls. It is plain HTTP, so keep it on the API server's own host
    #[arg(
        long,
        env = "KEYRAIL_AUTHORIZER_ADDRESS",
        default_value = "127.0.0.1:9446"
    )]
    authorizer_address: SocketAddr,

    /// The ServiceAccount, in Keyrail's namespace, whose reads are confined
    #[arg(long, env = "KEYRAIL_NODE_SERVICE_ACCOUNT", default_value = "csi-node", value_parser = ObjectName::typed)]
    node_service_account: ObjectName,

    /// The same for workload-api
    #[arg(long, env = "KEYRAIL_WORKLOAD_API_SERVICE_ACCOUNT", default_value = "workload-api", value_parser = ObjectName::typed)]
    workload_api_service_account: ObjectName,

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
    let client = keyrail_kube::connect().await?;
    let address = flags.authorizer_address;
    let accounts = [
        flags.node_service_account,
        flags.workload_api_service_account,
    ]
    .map(|account| format!("system:serviceaccount:{}:{account}", server.namespace));
    let denials: Counter = server.metrics.add(
        "authorizer_denials",
        "Reads by a csi-node that were denied",
        Counter::default(),
    );
    let authorize = async move |Json(review): Json<SubjectAccessReview>| {
        let denial = denial(&client, rule::decide(&review.spec, &accounts)).await;
        if let Some(reason) = &denial {
            tracing::warn!(reason, "denied");
            denials.inc();
        }
        let status = json!({"allowed": false, "denied": denial.is_some(), "reason": denial});
        Json(
            json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "status": status}),
        )
    };
    let listener = keyrail_runtime::listen(address)
        .await
        .with_context(|| format!("cannot listen on {address}: set --authorizer-address"))?;
    server.readiness.check("authorizer").pass();
    let routes = Router::new().route("/authorize", post(authorize));
    Ok(axum::serve(listener, routes)
        .with_graceful_shutdown(server.stop.cancelled_owned())
        .await?)
}

async fn denial(client: &Client, decision: Decision) -> Option<String> {
    match decision {
        Decision::NoOpinion => None,
        Decision::Deny(reason) => Some(reason),
        Decision::OnlyIfOn {
            node,
            namespace,
            pod,
        } => {
            let on_node =
                ListParams::default().fields(&format!("spec.nodeName={node},metadata.name={pod}"));
            match call(
                Api::<Pod>::namespaced(client.clone(), namespace.as_str()).list_metadata(&on_node),
            )
            .await
            {
                Ok(found) => found
                    .items
                    .is_empty()
                    .then(|| format!("no such Pod is on node {node}")),
                Err(error) => Some(format!("the Pod's node cannot be checked: {error}")),
            }
        }
    }
}
