//! The rows that call a driver's socket, on a node with no kubelet.

use std::time::Duration;

use anyhow::Result;
use keyrail_e2e::{
    FakeNode, Mount, Sandbox,
    measure::{median_and_tail, row, series, until_idle},
    until,
};
use keyrail_pki::KeyType;
use serde_json::json;

use super::{
    READY_KEYS, SCOPE, bursts,
    driver::{BURST, Driver, ONE_BY_ONE, at_once, in_turn, unpublish},
    floors,
};

/// How often csi-node is started, how long it then idles, and how many mounts count as its first.
const STARTS: usize = 3;
const IDLE: Duration = Duration::from_secs(30);
const FIRST: usize = 10;

pub async fn of_another_driver(driver: &Driver) {
    row(
        "One NodePublishVolume",
        driver.one_by_one(&[SCOPE]).await,
        floors::key(KeyType::Rsa2048),
        "",
    );
    let mounts = driver.prepare(BURST, &[SCOPE]).await;
    let (floor, burst) = (floors::keys_on_all_cores(BURST), at_once(&mounts).await);
    unpublish(&mounts).await;
    row(
        "100 at once",
        format!("{burst:.2?}"),
        format!("{floor:.2?}, the keys"),
        "",
    );
    row(
        "Deleting Pod with no PodListeners",
        driver.deleting().await,
        "",
        "",
    );
}

pub async fn of_csi_node() -> Result<()> {
    let sandbox = Sandbox::new().await;
    let mut node = FakeNode::without_driver(&sandbox.cluster).await;
    until_idle().await;
    let signature = floors::signature()?;

    let (driver, _) = Driver::in_use(&mut node, sandbox).await;
    bursts::with_keys_ready(&driver, &node, signature).await;
    let mounts = driver.prepare(ONE_BY_ONE, &[SCOPE]).await;
    after_starts(&mut node, &mounts, signature).await;
    bursts::beyond_the_pool(&driver, &mut node).await;

    node.start_driver_with(&["--log-level=info", "--ready-keys=0"])
        .await;
    row(
        "One NodePublishVolume, no key ready",
        driver.one_by_one(&[SCOPE]).await,
        floors::key(KeyType::Rsa2048),
        "",
    );
    let ecdsa = driver.sandbox.quick_class(json!({})).await;
    row(
        "The same, ECDSA",
        driver.one_by_one(&[SCOPE, ("class", &ecdsa)]).await,
        floors::key(KeyType::P256),
        "",
    );
    bursts::with_ecdsa(&driver, &ecdsa).await;

    row(
        "Deleting Pod with no PodListeners",
        driver.deleting().await,
        "",
        "0.3 s",
    );
    node.launch(&[
        "--node-name",
        &driver.node,
        "--log-level=info",
        "--bus-url=tls://localhost:1",
    ]);
    until("csi-node", async || {
        node.driver().log().contains("Pods: ready") && node.socket().exists()
    })
    .await;
    row("The same, bus down", driver.deleting().await, "", "1 s");
    Ok(())
}

pub async fn until_stocked(node: &FakeNode) {
    until("ready keys", async || {
        series(&node.driver().get("/metrics").await, "keyrail_ready_keys") >= READY_KEYS
    })
    .await;
}

pub async fn start_as_installed(node: &mut FakeNode) {
    node.start_driver_with(&["--log-level=info", &format!("--ready-keys={READY_KEYS}")])
        .await;
}

async fn after_starts(node: &mut FakeNode, mounts: &[Mount], signature: Duration) {
    let (mut very_first, mut first, mut later) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..STARTS {
        start_as_installed(node).await;
        // The idle time is part of what is measured.
        tokio::time::sleep(IDLE).await;
        let times = in_turn(mounts).await;
        very_first.push(times[0]);
        first.extend(&times[..FIRST]);
        later.extend(&times[FIRST..]);
    }
    row(
        "One NodePublishVolume, key ready",
        median_and_tail(&later),
        format!("{signature:.2?}, a signature"),
        "2 ms, and 10 ms",
    );
    phases(node).await;
    row(
        format_args!("The first {FIRST} after csi-node has started and idled for {IDLE:?}"),
        median_and_tail(&first),
        "",
        "as later ones",
    );
    row(
        "The very first of those",
        median_and_tail(&very_first),
        "",
        "",
    );
}

/// Of all mounts since csi-node started.
async fn phases(node: &FakeNode) {
    let page = node.driver().get("/metrics").await;
    let count = series(&page, "keyrail_mount_seconds_count{outcome=\"issued\"}");
    let mean = |name: &str| Duration::from_secs_f64(series(&page, name) / count);
    let phase = |phase| {
        let name = format!("keyrail_mount_phase_seconds_sum{{phase=\"{phase}\"}}");
        format!("{phase} {:.2?}", mean(&name))
    };
    let whole = mean("keyrail_mount_seconds_sum{outcome=\"issued\"}");
    let parts = ["pod", "content", "write"].map(phase).join(", ");
    row(
        "Its mean inside csi-node",
        format!("{whole:.2?}: {parts}"),
        "",
        "",
    );
}
