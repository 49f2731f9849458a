//! The rows that run real Pods.

use std::{collections::HashSet, pin::pin, time::Duration};

use anyhow::Context;
use futures::{
    StreamExt,
    future::{join, join_all},
};
use k8s_openapi::api::core::v1::Pod;
use keyrail_e2e::{
    PodSpec, Sandbox, Workload, eventually_within,
    measure::{CpuTimes, percentile, row, timed, until_idle},
    unique, until,
};
use kube::{
    Api,
    runtime::{WatchStreamExt, watcher},
};

use crate::{LISTENER, READY_KEYS, SCOPE};

const PODS: usize = 30;
const ROUNDS: usize = 5;

/// A name, a target, and what it adds to a Pod. The first is the floor.
type Variant = (&'static str, &'static str, fn(PodSpec) -> PodSpec);

const VARIANTS: [Variant; 4] = [
    ("no volume", "", |pod| pod),
    ("inline", "1.15×", |pod| {
        pod.inline("tls", &[("scope", "node,service=web")])
    }),
    // Each of these is issued twice, the second time with the Pod's IP.
    ("inline with scope pod", "1.15×", |pod| {
        pod.inline("tls", &[SCOPE])
    }),
    ("claims", "1.5×", |pod| pod.claim("tls", &[SCOPE])),
];

pub async fn starts() {
    let (sandbox, mut samples) = (
        Sandbox::new().await,
        VARIANTS.map(|_| (Vec::new(), CpuTimes::default())),
    );
    for _ in 0..ROUNDS {
        for ((.., add), (times, cpu)) in VARIANTS.iter().zip(&mut samples) {
            until_keys_are_ready(&sandbox).await;
            until_idle().await;
            let create =
                join_all((0..PODS).map(|_| sandbox.create(add(PodSpec::new(unique("web"))))));
            times.push(
                cpu.during(timed(join(create, until_running(&sandbox, PODS))))
                    .await,
            );
            sandbox.pods().delete_all().await;
            until("the Pods to go", async || {
                sandbox.pods().list().await.is_empty()
            })
            .await;
        }
    }
    let floor = percentile(samples[0].0.clone(), 50);
    for ((variant, target, _), (times, cpu)) in VARIANTS.iter().zip(samples) {
        let [least, median, most] = [0, 50, 100].map(|percent| percentile(times.clone(), percent));
        row(
            format_args!("{PODS} Pods to Running, {variant}, median of {ROUNDS}"),
            format!(
                "{median:.2?} ({least:.1?} to {most:.1?}), {:.2}×",
                median.div_duration_f64(floor)
            ),
            format!("{floor:.2?}, no volume"),
            target,
        );
        row("CPU for each of those", cpu.per(PODS * ROUNDS), "", "");
    }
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
async fn until_running(sandbox: &Sandbox, count: usize) {
    let pods = watcher(
        Api::<Pod>::namespaced(sandbox.cluster.client.clone(), &sandbox.namespace),
        watcher::Config::default().fields("status.phase=Running"),
    );
    let (mut pods, mut running) = (pin!(pods.applied_objects()), HashSet::new());
    while running.len() < count {
        running.extend(pods.next().await.and_then(|pod| pod.ok()?.metadata.name));
    }
}

async fn until_keys_are_ready(sandbox: &Sandbox) {
    let csi_node = Workload::new(&sandbox.cluster, "csi-node");
    let is_stocked = async || {
        csi_node
            .metric("keyrail_ready_keys")
            .await
            .iter()
            .all(|keys| *keys >= READY_KEYS)
            .then_some(())
            .context("not yet")
    };
    eventually_within(Duration::from_secs(600), "the nodes' keys", is_stocked).await;
}
