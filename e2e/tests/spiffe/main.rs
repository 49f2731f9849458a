//! The SPIFFE Workload API and SDS, with clients that are not ours.
//!
//! Pods are on `node1`, except in the test that restarts the workload-api of `node2`.
#![cfg(test)]

mod clients;
mod federation;
mod isolation;
mod limits;
mod mounts;
mod names;
mod python;
mod sds;
mod tokens;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use keyrail_e2e::{PodSpec, SYSTEM, Sandbox, eventually, http_get, socket::Socket};
use serde_json::Value;
use tonic::{Code, Status};

/// Runs a Pod with a socket, under a ServiceAccount of the same name.
async fn run(sandbox: &Sandbox, name: &str, class: &str) -> (Value, Socket) {
    let pod = sandbox
        .run_as_itself(PodSpec::new(name).socket(Some(class)))
        .await;
    let socket = Socket::in_pod(&pod);
    (pod, socket)
}

fn discovery_host() -> String {
    format!("spiffe-discovery.{SYSTEM}.svc.cluster.local")
}

/// A document that the issuers publish.
async fn published(path: &str) -> Value {
    eventually(path, async || {
        let text = http_get(&format!("{}:80", discovery_host()), path).await?;
        serde_json::from_str(&text).map_err(|_| anyhow::anyhow!("it says {text}"))
    })
    .await
}

/// A token's header and its claims.
fn decoded(token: &str) -> [Value; 2] {
    let mut parts = token
        .split('.')
        .map(|part| BASE64_URL_SAFE_NO_PAD.decode(part).unwrap());
    [(); 2].map(|()| serde_json::from_slice(&parts.next().unwrap()).unwrap())
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, Status>, code: Code, words: &str) {
    let status = outcome.err().expect("the call succeeded");
    assert!(
        status.code() == code && status.message().contains(words),
        "{status}"
    );
}
