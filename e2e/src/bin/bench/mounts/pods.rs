//! The rows that run real Pods.

use std::{
    collections::HashSet,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::Context;
use futures::{
    StreamExt,
    future::{join, join_all},
};
use k8s_openapi::api::core::v1::Pod;
use keyrail_e2e::{
    Cluster, PodSpec, Sandbox, Workload, eventually_within,
    measure::{median_and_tail, percentile, row, timed, until_idle},
    unique, until,
};
use kube::{
    Api,
    runtime::{WatchStreamExt, watcher},
};

use super::{LISTENER, READY_KEYS, SCOPE, takeovers::take_over};

pub const PODS: usize = 30;
/// The rounds with claims for each round of the floor, and for each with an inline volume.
const FLOOR_EVERY: usize = 2;
const INLINE_EVERY: usize = 5;

/// From the Pods' creation until the last was given a node, and until the last was Running.
#[derive(Clone, Copy)]
pub struct Round {
    pub scheduled: Duration,
    pub running: Duration,
}

pub fn with_claim(pod: PodSpec) -> PodSpec {
    pod.claim("tls", &[SCOPE])
}

pub async fn starts(rounds: usize) {
    let sandbox = Sandbox::new().await;
    compare(&sandbox, rounds, None).await;
    take_over(&sandbox).await;
    let first = start(&sandbox, with_claim).await;
    compare(&sandbox, rounds - 1, Some(first)).await;
    let Round { scheduled, running } = first;
    let measured = format!("{running:.2?}, scheduled after {scheduled:.2?}");
    row(
        "The first of those, which waits for no idle machine or ready keys",
        measured,
        "",
        "",
    );
}

async fn compare(sandbox: &Sandbox, rounds: usize, after_takeover: Option<Round>) {
    let when = after_takeover.map_or("", |_| ", after a takeover");
    let at_rest = async |add: fn(PodSpec) -> PodSpec| {
        until_keys_are_ready(&sandbox.cluster).await;
        until_idle().await;
        start(sandbox, add).await
    };
    let (mut bare, mut claims, mut inline) =
        (Vec::new(), Vec::from_iter(after_takeover), Vec::new());
    for round in 0..rounds {
        if round % FLOOR_EVERY == 0 {
            bare.push(at_rest(|pod| pod).await.running);
        }
        claims.push(at_rest(with_claim).await);
        if round % INLINE_EVERY == 0 && after_takeover.is_none() {
            // With scope `pod`, each is issued twice, the second time with the Pod's IP.
            inline.push(at_rest(|pod| pod.inline("tls", &[SCOPE])).await.running);
        }
    }
    let (floor, running) = (
        percentile(bare.clone(), 50),
        claims.iter().map(|it| it.running).collect(),
    );
    for (variant, times, target) in [("inline", inline, "1.15×"), ("claims", running, "1.25×")] {
        if times.is_empty() {
            continue;
        }
        let [median, worst] =
            [50, 100].map(|it| percentile(times.clone(), it).div_duration_f64(floor));
        row(
            format_args!("{PODS} Pods to Running, {variant}{when}"),
            format!("{}; {median:.2}× and {worst:.2}×", median_and_tail(&times)),
            format!("{}, no volume", median_and_tail(&bare)),
            target,
        );
    }
    let scheduled: Vec<_> = claims.iter().map(|it| it.scheduled).collect();
    row(
        "Of that, until the last claim was bound and its Pod scheduled",
        median_and_tail(&scheduled),
        "",
        "",
    );
}

async fn start(sandbox: &Sandbox, add: fn(PodSpec) -> PodSpec) -> Round {
    let round = start_and_keep(sandbox, add).await;
    clear(sandbox).await;
    round
}

pub async fn start_and_keep(sandbox: &Sandbox, add: fn(PodSpec) -> PodSpec) -> Round {
    let create = join_all((0..PODS).map(|_| sandbox.create(add(PodSpec::new(unique("web"))))));
    let (_, round) = join(create, until_running(sandbox, PODS)).await;
    eprintln!(
        "scheduled after {:.2?}, Running after {:.2?}",
        round.scheduled, round.running
    );
    round
}

pub async fn clear(sandbox: &Sandbox) {
    sandbox.pods().delete_all().await;
    until("the Pods to go", async || {
        sandbox.pods().list().await.is_empty()
    })
    .await;
}

pub async fn late_address() {
    let sandbox = Sandbox::new().await;
    sandbox.provide_listener_claim().await;
    let pod = sandbox
        .create(
            PodSpec::new("late")
                .with_listener()
                .claim("tls", &[LISTENER]),
        )
        .await;
    // The lateness is what is measured.
    tokio::time::sleep(Duration::from_secs(18)).await;
    let late = timed(join(
        sandbox.give_addresses(&pod, &["web.example"]),
        until_running(&sandbox, 1),
    ))
    .await;
    row(
        "Running after an address that came 18 s late",
        format!("{late:.2?}"),
        "",
        "2 s",
    );
}

/// By a watch, since polling would load the API server that is being measured.
async fn until_running(sandbox: &Sandbox, count: usize) -> Round {
    let pods = watcher(
        Api::<Pod>::namespaced(sandbox.cluster.client.clone(), &sandbox.namespace),
        watcher::Config::default().fields("spec.nodeName!="),
    );
    let (mut pods, began) = (pin!(pods.applied_objects()), Instant::now());
    let (mut seen, mut running, mut scheduled) = (HashSet::new(), HashSet::new(), Duration::ZERO);
    while running.len() < count {
        let Some(Ok(pod)) = pods.next().await else {
            continue;
        };
        if seen.insert(pod.metadata.name.clone()) {
            scheduled = began.elapsed();
        }
        if pod.status.and_then(|it| it.phase).as_deref() == Some("Running") {
            running.insert(pod.metadata.name);
        }
    }
    Round {
        scheduled,
        running: began.elapsed(),
    }
}

pub async fn until_keys_are_ready(cluster: &Cluster) {
    let csi_node = Workload::new(cluster, "csi-node");
    let is_stocked = async || {
        csi_node
            .metric("keyrail_ready_keys")
            .await
            .iter()
            // A node makes none until a volume has used one.
            .all(|keys| *keys == 0.0 || *keys >= READY_KEYS)
            .then_some(())
            .context("not yet")
    };
    eventually_within(Duration::from_secs(600), "the nodes' keys", is_stocked).await;
}
