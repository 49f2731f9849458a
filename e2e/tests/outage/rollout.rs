//! Each binary, replaced and scaled alone under steady churn.
//!
//! `cargo xtask upgrade` names, in `KEYRAIL_E2E_EARLIER`, the binaries that are to start from the
//! tag `earlier`.

mod stored;

use std::cell::Cell;

use futures::future::join_all;
use keyrail_e2e::{PodSpec, Sandbox, Workload, name, promptly, unique};

const SCALABLE: [&str; 5] = [
    "cluster-gate",
    "issuer",
    "listener-resolver",
    "nats",
    "provisioner",
];

fn is_upgraded(workload: &Workload) -> bool {
    let earlier = std::env::var("KEYRAIL_E2E_EARLIER").unwrap_or_default();
    earlier.split(',').any(|name| name == workload.name)
}

async fn start_earlier_release(workloads: &[Workload]) {
    for workload in workloads.iter().filter(|workload| is_upgraded(workload)) {
        workload.set_tag("earlier").await;
    }
    join_all(workloads.iter().map(Workload::until_settled)).await;
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn no_mount_fails_while_each_binary_is_rolled_and_scaled() {
    let sandbox = keyrail_e2e::gate::gated_sandbox().await;
    sandbox.provide_listener_claim().await;
    let workloads = Workload::all(&sandbox.cluster).await;
    start_earlier_release(&workloads).await;

    let (drivers_rolled, mounts) = (Cell::new(0), Cell::new(0));
    let disturb = async {
        for workload in &workloads {
            let is_driver = u32::from(workload.name == "csi-node");
            drivers_rolled.set(drivers_rolled.get() + is_driver);
            workload.set_tag("dev").await;
            if is_upgraded(workload) {
                workload.until_settled().await
            } else {
                workload.roll().await
            }
            drivers_rolled.set(drivers_rolled.get() + is_driver);
        }
        for replicas in [1, 3, 1, 2] {
            join_all(
                workloads
                    .iter()
                    .filter(|it| SCALABLE.contains(&&*it.name))
                    .map(|it| it.scale(replicas)),
            )
            .await;
        }
    };
    let churn = async |node: &str| loop {
        let before = drivers_rolled.get();
        let failures = mount(&sandbox, node).await;
        // A node has no driver for a moment, and its kubelet then tries again by itself.
        assert!(
            failures.is_empty() || before == 1 || drivers_rolled.get() != before,
            "{failures:?}"
        );
        mounts.set(mounts.get() + 1);
    };
    tokio::select! {
        () = disturb => {}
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
    let pod = PodSpec::new(unique("web")).with(
        "nodeSelector",
        serde_json::json!({"kubernetes.io/hostname": node}),
    );
    let pod = sandbox
        .create(
            pod.with_listener()
                .claim("tls", &[("scope", "listener-volume=listener")]),
        )
        .await;
    sandbox.give_addresses(&pod, &["web.example"]).await;
    promptly("a Pod", sandbox.until_ready(&pod)).await;
    let failures = sandbox.mount_failures(&pod).await;
    sandbox.pods().delete(name(&pod)).await;
    failures
}
