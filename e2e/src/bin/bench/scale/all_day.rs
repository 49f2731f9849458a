//! What the fleet costs while nothing happens, and what a restart and a CA rotation do to it.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use keyrail_api::secret_class::{ROTATE_CA, ROTATE_CA_WITHIN};
use keyrail_e2e::{
    Cluster, FakeNode, Mount, PodSpec, Sandbox, Workload, eventually_within,
    kinds::{CLASS, EVENT},
    measure::{CpuTimes, median_and_tail, row, series, timed, until_idle},
    unique,
};
use serde_json::json;

use super::{
    SCOPE,
    fleet::Fleet,
    node::{CHECK_EVERY, Tally},
    probe::{Probe, time_during},
};

/// A real csi-node with volumes of the fleet's class, to hold the simulated ones against.
struct Control {
    node: FakeNode,
    mounts: Vec<Mount>,
    sandbox: Sandbox,
}

impl Control {
    const VOLUMES: usize = 100;

    async fn start(class: &str) -> Self {
        let sandbox = Sandbox::new().await;
        let (mut node, mut mounts) = (FakeNode::without_driver(&sandbox.cluster).await, Vec::new());
        node.start_driver_with(&["--log-level=info"]).await;
        for _ in 0..Self::VOLUMES {
            let pod = PodSpec::new(unique("control")).on(&node.name);
            let pod = sandbox
                .create(pod.inline("tls", &[("class", class), SCOPE]))
                .await;
            let mount = node.mount(&pod, "tls");
            mount.publish().await;
            mounts.push(mount);
        }
        Self {
            node,
            mounts,
            sandbox,
        }
    }

    async fn questions(&self) -> f64 {
        let page = self.node.driver().get("/metrics").await;
        let answered = |service| {
            let labels = format!("service=\"{service}\",outcome=\"answered\"");
            series(
                &page,
                &format!("keyrail_bus_question_seconds_count{{{labels}}}"),
            )
        };
        answered("issue") + answered("follow")
    }

    async fn warnings(&self) -> usize {
        let events = self.sandbox.objects(EVENT).list().await;
        events.iter().filter(|it| it["type"] == "Warning").count()
    }
}

pub async fn measure(cluster: &Cluster, fleet: &Fleet, probe: &Probe) -> Result<()> {
    let (control, mounts) = (Control::start(&fleet.class).await, probe.prepare().await);
    let floor = idle_connections().await;
    let tally = fleet.mount_all().await?;
    let volumes = tally.mounted.load(Relaxed);
    until_idle().await;
    let at_rest = steady_load(&tally, &control, volumes, floor).await?;

    let events = async || {
        format!(
            "so far {} postponed checks, {} failed attempts, {} Events and {} of the real node's",
            tally.postponed.load(Relaxed),
            tally.failures.load(Relaxed),
            tally.events.load(Relaxed),
            control.warnings().await
        )
    };
    let issuers = Workload::new(cluster, "issuer");
    let (roll, times) = time_during(&mounts, timed(issuers.roll())).await?;
    row(
        "Both issuers are restarted, in turn",
        format!("{roll:.1?}; {}", events().await),
        "",
        "no Event",
    );
    row("One mount meanwhile", median_and_tail(&times), "", "50 ms");

    until_idle().await;
    let mut cpu = CpuTimes::default();
    let leaves = || Vec::from_iter(control.mounts.iter().map(|it| it.volume.leaf()));
    let before = leaves();
    let rotation = cpu.during(rotate(cluster, &fleet.class, &tally, &control));
    let (spread, times) = time_during(&mounts, rotation).await?;
    let replaced = before
        .iter()
        .zip(leaves())
        .filter(|(old, new)| *old != new)
        .count();
    row(
        format_args!("A new CA reaches {volumes} volumes"),
        format!(
            "{spread:.1?}, with {} signatures for volumes that were not due; {}",
            tally.early_renewals.load(Relaxed) + replaced,
            events().await
        ),
        "",
        "no signature, no Event",
    );
    row("One mount meanwhile", median_and_tail(&times), "", "50 ms");
    row("CPU for each node", cpu.per(fleet.size()), "", "");

    until_at_rest(at_rest).await;
    let roll = timed(Workload::new(cluster, "nats").roll()).await;
    let rest = until_at_rest(at_rest).await.as_secs();
    row(
        "Every NATS server is restarted, in turn",
        format!("{roll:.1?}, at rest {rest} s later; {}", events().await),
        "",
        "no Event, 30 s",
    );
    if let Some(cause) = tally.first_event.get() {
        row("The first of the Events", cause, "", "");
    }
    Ok(())
}

/// What the issuers and NATS use for nodes that are connected, and have no volume.
async fn idle_connections() -> String {
    const WINDOW: Duration = Duration::from_secs(30);
    until_idle().await;
    let [issuers, nats] = CpuTimes::cores(["issuer", "nats-server"], WINDOW).await;
    format!("{issuers:.4} and {nats:.4} with no volume")
}

/// Over one whole interval, in which every node asks once. Returns the cores of the issuers and NATS.
async fn steady_load(
    tally: &Tally,
    control: &Control,
    volumes: usize,
    floor: String,
) -> Result<f64> {
    let counts = || {
        [&tally.checks, &tally.postponed, &tally.renewals].map(|it: &AtomicUsize| it.load(Relaxed))
    };
    let (before, asked) = (counts(), control.questions().await);
    let programs = ["issuer", "nats-server", "kube-apiserver"];
    let [issuers, nats, api_server] = CpuTimes::cores(programs, CHECK_EVERY).await;
    let [checks, postponed, renewals] = [0, 1, 2].map(|it| counts()[it] - before[it]);
    ensure!(
        issuers > 0.0 && nats > 0.0,
        "no process of the issuer or of NATS was seen"
    );
    row(
        format_args!("{volumes} volumes at rest: cores of the issuers and NATS"),
        format!("{:.4}: {issuers:.4} and {nats:.4}", issuers + nats),
        floor,
        "",
    );
    row(
        "The API server's, for all that it does",
        format!("{api_server:.3}"),
        "",
        "",
    );
    row(
        format_args!("Their work in {CHECK_EVERY:?}"),
        format!("{checks} checks, {postponed} postponed, and {renewals} renewals"),
        format!(
            "{} questions for the {} volumes of a real csi-node",
            control.questions().await - asked,
            Control::VOLUMES
        ),
        "",
    );
    Ok(issuers + nats)
}

/// Waits until the issuers and NATS use little more than `at_rest` cores, and returns how long
/// that took.
async fn until_at_rest(at_rest: f64) -> Duration {
    const WINDOW: Duration = Duration::from_secs(5);
    let start = Instant::now();
    eventually_within(CHECK_EVERY * 2, "the fleet to be at rest", async || {
        let since = start.elapsed();
        let [issuers, nats] = CpuTimes::cores(["issuer", "nats-server"], WINDOW).await;
        let cores = issuers + nats;
        ensure!(cores < at_rest * 1.5 + 0.02, "they use {cores:.2} cores");
        Ok(since)
    })
    .await
}

async fn rotate(cluster: &Cluster, class: &str, tally: &Tally, control: &Control) -> Duration {
    let (start, annotations) = (
        Instant::now(),
        json!({ROTATE_CA: "1", ROTATE_CA_WITHIN: "1h"}),
    );
    cluster
        .all(CLASS)
        .patch(class, json!({"metadata": {"annotations": annotations}}))
        .await;
    eventually_within(CHECK_EVERY * 3, "the new CA to be everywhere", async || {
        let left = tally.mounted.load(Relaxed) - tally.with_new_trust.load(Relaxed);
        ensure!(left == 0, "{left} volumes lack it");
        ensure!(
            control.mounts.iter().all(|it| it.volume.trust().len() == 2),
            "the real node lacks it"
        );
        Ok(())
    })
    .await;
    start.elapsed()
}
