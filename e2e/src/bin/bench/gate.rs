//! Measures the installed cluster-gate.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use keyrail_e2e::{
    Sandbox, Workload, eventually_within,
    gate::{GATE, condition, crowd, gated_sandbox, holds_any, is_held, needing, rehearse, supply},
    kinds::SECRET,
    kubectl,
    measure::{heading, largest_mib, percentile, row, timed, until_idle},
};
use serde_json::json;

const ROUNDS: usize = 20;
const CROWD: usize = 500;
const ADMISSIONS: usize = 1000;
const LARGE_VALUE: usize = 50_000;
const LONG: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Flags {
    /// The number of Secrets for the memory figures, or 0 to leave those out
    #[arg(default_value_t = 10_000)]
    secrets: usize,
}

#[tokio::main]
pub async fn run(Flags { secrets }: Flags) -> Result<()> {
    let (gated, plain) = (gated_sandbox().await, Sandbox::new().await);
    heading("cluster-gate");
    admission(&gated, &plain, "").await?;
    report_and_release(&gated, "alone", "").await?;

    crowd(&gated, CROWD, "of-the-crowd").await;
    // Reports are written in the order of names, so this one's comes last.
    gated.create(needing("last", "of-the-crowd")).await;
    poll(async || !condition(&gated.pods().get("last").await).is_null()).await?;
    let among = format!(", beside {CROWD} held Pods");
    admission(&gated, &plain, &among).await?;
    report_and_release(&gated, "among", &among).await?;
    let start = Instant::now();
    supply(&gated, "of-the-crowd").await;
    wait("the crowd's release", async || !holds_any(&gated).await).await;
    row(
        format_args!("Release of {CROWD} Pods by one Secret"),
        format!("{:.1?}", start.elapsed()),
        "",
        "",
    );

    if secrets == 0 {
        Ok(())
    } else {
        memory(&gated, secrets).await
    }
}

/// Looks often, because the wait is what is measured.
async fn poll(mut holds: impl AsyncFnMut() -> bool) -> Result<()> {
    let start = Instant::now();
    while !holds().await {
        ensure!(start.elapsed() < LONG, "the gate did not act in {LONG:?}");
        tokio::time::sleep(Duration::from_millis(3)).await;
    }
    Ok(())
}

async fn wait(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually_within(LONG, what, async || {
        holds().await.then_some(()).context("it did not happen")
    })
    .await;
}

async fn report_and_release(sandbox: &Sandbox, stem: &str, setting: &str) -> Result<()> {
    let (mut reports, mut releases) = (Vec::new(), Vec::new());
    for name in (0..ROUNDS).map(|round| format!("{stem}-{round}")) {
        let start = Instant::now();
        let pod = sandbox.create(needing(&name, &name)).await;
        poll(async || !condition(&sandbox.pods().get(&name).await).is_null()).await?;
        poll(async || !sandbox.events(&pod).await.is_empty()).await?;
        reports.push(start.elapsed());
        let start = Instant::now();
        supply(sandbox, &name).await;
        poll(async || !is_held(&sandbox.pods().get(&name).await)).await?;
        releases.push(start.elapsed());
    }
    for (what, times) in [
        ("Pod sent to condition and Event", reports),
        ("Secret sent to Pod released", releases),
    ] {
        let (median, worst) = (percentile(times.clone(), 50), percentile(times, 100));
        row(
            format_args!("{what}{setting}"),
            format!("median {median:.0?}, worst of {ROUNDS} {worst:.0?}"),
            "",
            "under 1 s",
        );
    }
    Ok(())
}

/// Dry runs, in turns with and without the gate, so that both meet the same noise.
async fn admission(gated: &Sandbox, plain: &Sandbox, setting: &str) -> Result<()> {
    for (what, secret) in [
        ("that lacks nothing", "present"),
        ("that is held", "absent"),
    ] {
        if !gated.objects(SECRET).exists("present").await {
            supply(gated, "present").await;
        }
        until_idle().await;
        let (mut with, mut without, before) = (Vec::new(), Vec::new(), webhook_calls()?);
        for _ in 0..ADMISSIONS {
            for (sandbox, times) in [(gated, &mut with), (plain, &mut without)] {
                times.push(timed(rehearse(sandbox, needing("probe", secret))).await);
            }
        }
        let after = webhook_calls()?;
        let share = 100.0 * (after.0 - before.0) / (after.1 - before.1);
        let [median, tail] = [50, 99]
            .map(|it| percentile(with.clone(), it).saturating_sub(percentile(without.clone(), it)));
        let measured = format!(
            "median {median:.1?}, 99th percentile {tail:.1?}; {share:.1}% of calls within 5 ms"
        );
        row(
            format_args!("Added by admission of a Pod {what}{setting}"),
            measured,
            "",
            "under 5 ms at the 99th",
        );
    }
    Ok(())
}

/// The API server's own count of its calls to the Pod webhook: those within 5 ms, and all.
fn webhook_calls() -> Result<(f64, f64)> {
    let metrics = kubectl("get --raw /metrics")?;
    let sum = |bound: &str| {
        let words = [
            "webhook_admission_duration_seconds_bucket",
            "name=\"pods.gate.keyrail.dev\"",
            bound,
        ];
        let lines = metrics
            .lines()
            .filter(|line| words.iter().all(|word| line.contains(word)));
        lines
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    };
    Ok((sum("le=\"0.005\""), sum("le=\"+Inf\"")))
}

async fn memory(sandbox: &Sandbox, count: usize) -> Result<()> {
    let (gate, secrets) = (
        Workload::new(&sandbox.cluster, GATE),
        sandbox.objects(SECRET),
    );
    for size in [50, LARGE_VALUE] {
        let content = json!({"stringData": {"value": "x".repeat(size)}});
        let write = async |n: usize| match size {
            LARGE_VALUE => drop(secrets.patch(&format!("bulk-{n}"), content.clone()).await),
            _ => drop(secrets.create(&format!("bulk-{n}"), content.clone()).await),
        };
        stream::iter(0..count).for_each_concurrent(4, write).await;
        // A watch is in order, so this release shows that the Lease holder has seen them all.
        let last = format!("after-{size}");
        sandbox.create(needing(&last, &last)).await;
        supply(sandbox, &last).await;
        wait("the watch to catch up", async || !holds_any(sandbox).await).await;
        let watched = largest_mib(&gate, "VmRSS").await;
        gate.roll().await;
        let instances = gate.pods().await.len();
        wait("the Secrets to be listed", async || {
            gate.logs().await.matches(" secrets: ready").count() >= instances
        })
        .await;
        let (listed, peak) = (
            largest_mib(&gate, "VmRSS").await,
            largest_mib(&gate, "VmHWM").await,
        );
        let measured = format!(
            "{watched:.0} MiB as they came; {listed:.0} MiB after a restart, with a peak of {peak:.0} MiB"
        );
        row(
            format_args!("Resident memory with {count} Secrets of {size} bytes"),
            measured,
            "",
            "the same for both sizes",
        );
    }
    Ok(())
}
