//! The rows that make many calls at once.

use std::time::Duration;

use keyrail_e2e::{
    FakeNode, audit,
    measure::{CpuTimes, median_and_tail, memory_mib, resident_mib, row, until_idle},
    until,
};
use serde_json::Value;

use super::{
    READY_KEYS, SCOPE,
    calls::{start_as_installed, until_stocked},
    driver::{BURST, Driver, at_once, unpublish},
    floors,
};

const LARGE_BURST: usize = 400;
/// The search for primes is a matter of luck, so one round would say little.
const ROUNDS: u32 = 4;

pub async fn beyond_the_pool(driver: &Driver, node: &mut FakeNode) {
    let mounts = driver.prepare_inline(LARGE_BURST, &[SCOPE]).await;
    let lacking = LARGE_BURST - READY_KEYS as usize;
    let (mut bare, mut times, mut cpu) = (Duration::ZERO, Vec::new(), CpuTimes::default());
    for _ in 0..ROUNDS {
        // A new csi-node fills its pool at once. After a burst, it would wait first.
        start_as_installed(node).await;
        until_stocked(node).await;
        until_idle().await;
        bare += floors::keys_on_all_cores(lacking) / ROUNDS;
        times.push(cpu.during(at_once(&mounts)).await);
        unpublish(&mounts).await;
    }
    let mean = times.iter().sum::<Duration>() / ROUNDS;
    row(
        format_args!("{LARGE_BURST} at once, with a full pool"),
        format!(
            "{}; mean {mean:.2?}, {:.2}×",
            median_and_tail(&times),
            mean.div_duration_f64(bare)
        ),
        format!("{bare:.2?}, the {lacking} keys that it lacks"),
        "1.05×",
    );
    row(
        "CPU for each of those",
        cpu.per(LARGE_BURST * times.len()),
        "",
        "",
    );
}

pub async fn with_ecdsa(driver: &Driver, class: &str) {
    let mounts = driver
        .prepare_inline(LARGE_BURST, &[SCOPE, ("class", class)])
        .await;
    let (mut times, mut cpu) = (Vec::new(), CpuTimes::default());
    for _ in 0..ROUNDS {
        // The namespace earns back its burst allowance meanwhile.
        tokio::time::sleep(Duration::from_secs(4)).await;
        until_idle().await;
        times.push(cpu.during(at_once(&mounts)).await);
        unpublish(&mounts).await;
    }
    row(
        format_args!("{LARGE_BURST} at once, ECDSA"),
        median_and_tail(&times),
        "",
        "0.5 s",
    );
    row(
        "CPU for each of those",
        cpu.per(LARGE_BURST * times.len()),
        "",
        "",
    );
}

pub async fn with_keys_ready(driver: &Driver, node: &FakeNode, signature: Duration) {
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
        "12 / 25 MiB",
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
