//! Kubernetes' own Pod certificates, ClusterTrustStores, and injected CAs.
#![cfg(test)]

mod clusters;
mod injection;
mod signer;
mod stores;
mod waits;

use keyrail_e2e::{Cluster, Sandbox};
use keyrail_pki::Certificate;
use serde_json::json;

fn certificates(pem: &str) -> Vec<Certificate> {
    Certificate::all_from_pem(pem.as_bytes()).unwrap()
}

/// The API server, as trust-distributor sees it.
async fn as_distributor(sandbox: &Sandbox) -> Cluster {
    let cluster = &sandbox.cluster;
    let token = cluster.token("trust-distributor", json!({})).await;
    Cluster::with(cluster.kubeconfig(&cluster.address(), Some(&token))).await
}
