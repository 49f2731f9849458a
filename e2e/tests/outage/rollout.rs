//! Each binary is rolled once and the servers are scaled, under steady churn and mutual TLS.
//!
//! `cargo xtask upgrade` names, in `KEYRAIL_E2E_EARLIER`, the binaries that are to start from the
//! tag `earlier`. Then the roll is an upgrade, one binary at a time. The issuer goes first, or last
//! if `KEYRAIL_E2E_ISSUER` says so.

mod reload;
mod stored;

use std::cell::Cell;

use futures::{StreamExt, future::join_all, stream};
use keyrail_e2e::{
    Installation, PodSpec, Sandbox, Workload, endurance::Peers, gate::gated_sandbox, name, soon,
    unique,
};

const SCALABLE: [&str; 5] = [
    "cluster-gate",
    "issuer",
    "listener-resolver",
    "nats",
    "provisioner",
];
const ROLLS_AT_ONCE: usize = 4;

/// What the kubelet says of a driver that is stopping or not there. It tries again by itself.
const NO_DRIVER: [&str; 3] = [
    "not found in the list of registered CSI drivers",
    "code = Unavailable",
    "had to end the call early",
];

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn no_mount_or_connection_fails_and_nothing_is_lost_while_each_binary_is_rolled_and_scaled() {
    let installation = Installation::borrow().await;
    let workloads = Workload::all(&installation.cluster).await;
    let [csi_node, issuer] = ["csi-node", "issuer"].map(|name| installation.workload(name));
    let earlier = std::env::var("KEYRAIL_E2E_EARLIER").unwrap_or_default();
    for name in earlier.split_terminator(',') {
        installation.workload(name).set_tag("earlier").await;
    }
    reload::switch_off(&csi_node).await;
    installation.until_settled().await;
    let (sandbox, peers, all_is_kept, the_signal_comes) = tokio::join!(
        gated_sandbox(),
        Peers::start(),
        stored::store(),
        reload::owe_a_signal()
    );
    sandbox.provide_listener_claim().await;

    // 0 before csi-node rolls, 1 meanwhile, and 2 afterwards.
    let (driver_steps, mounts) = (Cell::new(0), Cell::new(0));
    let disturb = async {
        let at_once = if earlier.is_empty() { ROLLS_AT_ONCE } else { 1 };
        let (first, last) = match std::env::var("KEYRAIL_E2E_ISSUER").as_deref() {
            Ok("last") => (None, Some(&issuer)),
            _ => (Some(&issuer), None),
        };
        let is_other = |it: &&Workload| it.name != csi_node.name && it.name != issuer.name;
        stream::iter(first.into_iter().chain(workloads.iter().filter(is_other)))
            .for_each_concurrent(at_once, |it| installation.roll_back(it))
            .await;
        driver_steps.set(1);
        installation.roll_back(&csi_node).await;
        driver_steps.set(2);
        if let Some(issuer) = last {
            // Long enough for the new nodes to renew with the earlier issuer.
            peers.until_a_new_ca_serves().await;
            installation.roll_back(issuer).await;
        }
        let scale = async {
            for replicas in [1, 3, 1, 2] {
                let servers = SCALABLE.map(|name| installation.workload(name));
                join_all(servers.iter().map(|it| it.scale(replicas))).await;
            }
        };
        tokio::join!(scale, all_is_kept, the_signal_comes);
        peers.until_a_new_ca_serves().await;
    };
    let churn = async |node: &str| loop {
        let before = driver_steps.get();
        let mut failures = mount(&sandbox, node).await;
        if before < 2 && driver_steps.get() > 0 {
            failures.retain(|it| !NO_DRIVER.iter().any(|words| it.contains(words)));
        }
        assert_eq!(failures, [""; 0]);
        mounts.set(mounts.get() + 1);
    };
    tokio::select! {
        () = peers.talk_through(disturb) => {}
        _ = join_all([churn("node1"), churn("node2")]) => {}
    }
    eprintln!(
        "{} Pods started while {} workloads were rolled",
        mounts.get(),
        workloads.len()
    );
    assert!(mounts.get() > workloads.len());
}

/// Runs a Pod that needs every server, and returns the kubelet's complaints.
async fn mount(sandbox: &Sandbox, node: &str) -> Vec<String> {
    let pod = PodSpec::new(unique("web")).scheduled_on(node);
    let pod = sandbox
        .create(
            pod.with_listener()
                .claim("tls", &[("scope", "listener-volume=listener")]),
        )
        .await;
    sandbox.give_addresses(&pod, &["web.example"]).await;
    soon("a Pod", sandbox.until_ready(&pod)).await;
    let failures = sandbox.mount_failures(&pod).await;
    sandbox.pods().delete(name(&pod)).await;
    failures
}
