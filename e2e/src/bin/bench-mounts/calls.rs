//! The rows that call a driver's socket, on a node with no kubelet.

use std::time::Duration;

use anyhow::Result;
use keyrail_e2e::{
    FakeNode, Mount, Sandbox, audit,
    measure::{CpuTimes, memory_mib, resident_mib, row, series, until_idle},
    until,
};
use keyrail_pki::KeyType;
use serde_json::{Value, json};

use crate::{
    READY_KEYS, SCOPE,
    driver::{BURST, Driver, ONE_BY_ONE, at_once, in_turn, unpublish},
    floors,
};

/// The search for primes is a matter of luck, so one round would say little.
const UNREADY_ROUNDS: usize = 8;

pub async fn of_another_driver(driver: &Driver) {
    row(
        "One NodePublishVolume, median",
        driver.one_by_one(&[SCOPE]).await,
        floors::key(KeyType::Rsa2048),
        "",
    );
    let mounts = driver.prepare(BURST, &[SCOPE]).await;
    let (floor, burst) = (floors::keys_on_all_cores(), at_once(&mounts).await);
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
    let driver = Driver {
        sandbox,
        node: node.name.clone(),
        kubelet: node.root.path().into(),
        socket: node.socket(),
    };
    until_idle().await;
    let signature = floors::signature()?;

    let as_installed = ["--log-level=info", &format!("--ready-keys={READY_KEYS}")];
    node.start_driver_with(&as_installed).await;
    ready_burst(&driver, &node, signature).await;
    let mounts = driver.prepare(ONE_BY_ONE, &[SCOPE]).await;
    profiled(
        "One NodePublishVolume, median, key ready, with a head start",
        &node,
        &mounts,
        signature,
    )
    .await;
    // Pods that are older than csi-node get no head start.
    let mounts = driver.prepare(ONE_BY_ONE, &[SCOPE]).await;
    node.start_driver_with(&as_installed).await;
    profiled("The same, with no head start", &node, &mounts, signature).await;

    node.start_driver_with(&["--log-level=info", "--ready-keys=0"])
        .await;
    row(
        "The same, no key ready",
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
    unready_bursts(&driver).await;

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

async fn until_stocked(node: &FakeNode) {
    until("ready keys", async || {
        series(&node.driver().get("/metrics").await, "keyrail_ready_keys") >= READY_KEYS
    })
    .await;
}

/// The class is new to csi-node, so none of these has a head start.
async fn ready_burst(driver: &Driver, node: &FakeNode, signature: Duration) {
    let process = node.driver().id();
    let memory = || {
        format!(
            "{:.1} MiB ({:.1} its own)",
            resident_mib(process),
            memory_mib(process, "RssAnon")
        )
    };
    until_stocked(node).await;
    let idle = memory();
    let (mounts, mark, mut cpu) = (
        driver.prepare(BURST, &[SCOPE]).await,
        audit::Mark::now(),
        CpuTimes::default(),
    );
    let burst = cpu.during(at_once(&mounts)).await;
    let is_annotated = |pod: &Value| pod["metadata"]["annotations"].is_object();
    until("the annotations", async || {
        driver.sandbox.pods().list().await.iter().all(is_annotated)
    })
    .await;
    until_stocked(node).await;

    let floor = format!("{:.2?}, the signatures", signature * BURST as u32);
    row(
        "100 at once, keys ready",
        format!("{burst:.2?}"),
        floor,
        "0.4 s",
    );
    row("CPU for each of those", cpu.per(BURST), "", "");
    let peak = memory_mib(process, "VmHWM");
    row(
        "Resident memory, idle / after the burst",
        format!("{idle} / {}, peak {peak:.1} MiB", memory()),
        "",
        "15 / 25 MiB",
    );
    let calls = [
        mark.calls_from(&node.name),
        mark.calls_by("issuer"),
        mark.calls_by("listener-resolver"),
    ]
    .concat();
    row(
        "API calls per mount",
        api_calls(&calls),
        "",
        "0 reads, 1 write",
    );
    unpublish(&mounts).await;
}

/// Lease renewals go on regardless, and a TokenReview is for a node and a minute, so neither
/// belongs to a mount.
fn api_calls(calls: &[Value]) -> String {
    let is_on = |call: &Value, resource: &str| call["objectRef"]["resource"] == resource;
    let per_mount = |verbs: &[&str]| {
        let own = calls
            .iter()
            .filter(|call| !is_on(call, "leases") && !is_on(call, "tokenreviews"));
        own.filter(|call| verbs.iter().any(|verb| call["verb"] == *verb))
            .count() as f64
            / BURST as f64
    };
    let (reads, writes) = (
        per_mount(&["get", "list"]),
        per_mount(&["create", "patch", "update", "delete"]),
    );
    let reviews = calls
        .iter()
        .filter(|call| is_on(call, "tokenreviews"))
        .count();
    format!("{reads:.2} reads, {writes:.2} writes; {reviews} TokenReviews for all {BURST}")
}

async fn profiled(what: &str, node: &FakeNode, mounts: &[Mount], signature: Duration) {
    until_stocked(node).await;
    let before = node.driver().get("/metrics").await;
    row(
        what,
        in_turn(mounts).await,
        format!("{signature:.2?}, a signature"),
        "4 ms",
    );
    let after = node.driver().get("/metrics").await;
    let mean = |name: &str| {
        Duration::from_secs_f64((series(&after, name) - series(&before, name)) / ONE_BY_ONE as f64)
    };
    let phase = |phase| {
        format!(
            "{phase} {:.2?}",
            mean(&format!(
                "keyrail_mount_phase_seconds_sum{{phase=\"{phase}\"}}"
            ))
        )
    };
    let whole = mean("keyrail_mount_seconds_sum{outcome=\"issued\"}");
    row(
        "Its mean inside csi-node",
        format!(
            "{whole:.2?}: {}",
            ["pod", "content", "write"].map(phase).join(", ")
        ),
        "",
        "",
    );
}

async fn unready_bursts(driver: &Driver) {
    let (mut bare, mut unready, mut cpu) = (Duration::ZERO, Duration::ZERO, CpuTimes::default());
    for _ in 0..UNREADY_ROUNDS {
        let mounts = driver.prepare(BURST, &[SCOPE]).await;
        bare += floors::keys_on_all_cores() / UNREADY_ROUNDS as u32;
        unready += cpu.during(at_once(&mounts)).await / UNREADY_ROUNDS as u32;
        unpublish(&mounts).await;
        driver.remove(&mounts).await;
    }
    row(
        format_args!("100 at once, none ready, mean of {UNREADY_ROUNDS}"),
        format!("{unready:.2?}, {:.2}×", unready.div_duration_f64(bare)),
        format!("{bare:.2?}, the keys"),
        "1.1×",
    );
    row(
        "CPU for each of those",
        cpu.per(BURST * UNREADY_ROUNDS),
        "",
        "",
    );
}
