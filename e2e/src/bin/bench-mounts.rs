//! Measures mounts through the real socket, bus and API server. `cargo xtask bench` runs it.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use clap::Parser;
use futures::{StreamExt, future::join_all};
use k8s_openapi::api::core::v1::Pod;
use keyrail_e2e::{
    FakeNode, Mount, Options, PodSpec, Sandbox, Workload, audit, eventually_within,
    kinds::PERSISTENT_VOLUME,
    measure::{heading, percentile, resident_mib, row, series, timed},
    name, unique, until,
};
use keyrail_pki::{Authority, KeyType, Leaf, PrivateKey, Usage};
use kube::{
    Api,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};

const BURST: usize = 100;
const ONE_BY_ONE: usize = 40;
const PODS: usize = 30;
const SCOPE: (&str, &str) = ("scope", "node,pod,service=web");
const LISTENER: (&str, &str) = ("scope", "listener-volume=listener");
const LONG: Duration = Duration::from_secs(600);

#[derive(Parser)]
struct Flags {
    /// Measure only the calls, on another driver's socket
    #[arg(long, requires_all = ["kubelet_dir", "node"])]
    socket: Option<PathBuf>,
    /// The directory under which that driver accepts targets
    #[arg(long)]
    kubelet_dir: Option<PathBuf>,
    /// The Node that it serves, which must have no kubelet
    #[arg(long)]
    node: Option<String>,
    /// Leave out the rows that run real Pods
    #[arg(long)]
    calls_only: bool,
}

struct Driver<'a> {
    sandbox: &'a Sandbox,
    node: String,
    kubelet: PathBuf,
    socket: PathBuf,
}

#[tokio::main]
async fn main() -> Result<()> {
    let (flags, sandbox) = (Flags::parse(), Sandbox::new().await);
    heading("Mounts");
    if let (Some(socket), Some(kubelet), Some(node)) = (flags.socket, flags.kubelet_dir, flags.node) {
        let driver = Driver { sandbox: &sandbox, node, kubelet, socket };
        row("One NodePublishVolume, median", driver.one_by_one(&[SCOPE]).await, key(KeyType::Rsa2048), "");
        row(
            "100 at once",
            format!("{:.2?}", at_once(&driver.prepare(BURST, &[SCOPE]).await).await),
            format!("{:.2?}", keys_on_all_cores()),
            "",
        );
        return Ok(());
    }
    until_keys_are_ready(&sandbox).await;
    calls(&sandbox).await?;
    if !flags.calls_only {
        pods(&sandbox).await;
    }
    Ok(())
}

async fn calls(sandbox: &Sandbox) -> Result<()> {
    let mut node = FakeNode::without_driver(&sandbox.cluster).await;
    let driver =
        Driver { sandbox, node: node.name.clone(), kubelet: node.root.path().to_owned(), socket: node.socket() };
    let is_stocked = async |node: &FakeNode| {
        until("ready keys", async || series(&node.driver().get("/metrics").await, "keyrail_ready_keys") >= 128.0).await
    };
    node.start_driver_with(&["--log-level=info", "--ready-keys=128"]).await;
    is_stocked(&node).await;
    let (idle, mounts) = (resident_mib(node.driver().id()), driver.prepare(BURST, &[SCOPE]).await);
    driver.prepare(1, &[SCOPE]).await[0].publish().await;
    let mark = audit::Mark::now();
    let burst = timed(join_all(mounts.iter().map(Mount::publish))).await;
    let is_annotated = |pod: &Value| pod["metadata"]["annotations"].is_object();
    until("the annotations", async || sandbox.pods().list().await.iter().all(is_annotated)).await;
    let after = resident_mib(node.driver().id());
    let calls = [mark.calls_from(&node.name), mark.calls_by("issuer"), mark.calls_by("listener-resolver")].concat();
    let count = |verbs: &[&str]| {
        let counts =
            |call: &&Value| call["objectRef"]["resource"] != "leases" && verbs.iter().any(|verb| call["verb"] == *verb);
        calls.iter().filter(counts).count() as f64 / BURST as f64
    };
    join_all(mounts.iter().map(Mount::unpublish)).await;
    is_stocked(&node).await;
    let signature = signature()?;
    row(
        "One NodePublishVolume, median, key ready",
        driver.one_by_one(&[SCOPE]).await,
        format!("{signature:.2?}, a signature"),
        "4 ms",
    );

    node.start_driver_with(&["--log-level=info"]).await;
    row("The same, no key ready", driver.one_by_one(&[SCOPE]).await, key(KeyType::Rsa2048), "");
    row(
        "The same, ECDSA",
        driver.one_by_one(&[SCOPE, ("class", &sandbox.quick_class(json!({})).await)]).await,
        key(KeyType::P256),
        "",
    );
    row(
        "100 at once, keys ready",
        format!("{burst:.2?}"),
        format!("{:.2?}, the signatures", signature * BURST as u32),
        "0.4 s",
    );
    let (mut bare, mut unready) = (Duration::ZERO, Duration::ZERO);
    // The search for primes is a matter of luck, so one round would say little.
    for _ in 0..3 {
        unready += at_once(&driver.prepare(BURST, &[SCOPE]).await).await / 3;
        bare += keys_on_all_cores() / 3;
    }
    row(
        "100 at once, none ready, mean of 3",
        format!("{unready:.2?}, {:.2}×", unready.div_duration_f64(bare)),
        format!("{bare:.2?}, the keys"),
        "1.1×",
    );
    row(
        "API calls per mount",
        format!("{:.2} reads, {:.2} writes", count(&["get", "list"]), count(&["create", "patch", "update"])),
        "",
        "0 reads, 1 write",
    );
    row("Deleting Pod with no PodListeners", driver.deleting().await, "", "0.3 s");
    node.launch(&["--node-name", &driver.node, "--log-level=info", "--bus-url=tls://localhost:1"]);
    until("csi-node", async || node.driver().log().contains("Pods: ready") && node.socket().exists()).await;
    row("The same, bus down", driver.deleting().await, "", "1 s");
    row("Resident memory, idle / after the burst", format!("{idle:.1} / {after:.1} MiB"), "", "15 / 25 MiB");
    Ok(())
}

impl Driver<'_> {
    /// Pods with claim-backed volumes, once Kubernetes has nothing left to do for them.
    async fn prepare(&self, count: usize, options: Options<'_>) -> Vec<Mount> {
        let pod = |_| {
            self.sandbox.create(
                PodSpec::new(unique("web"))
                    .on(&self.node)
                    .with("subdomain", "web")
                    .with_listener()
                    .claim("tls", options),
            )
        };
        let pods = join_all((0..count).map(pod)).await;
        let claims = self.sandbox.objects(keyrail_e2e::kinds::CLAIM);
        for pod in &pods {
            claims
                .until(&format!("{}-tls", name(pod)), "to be bound", |claim| claim["status"]["phase"] == "Bound")
                .await;
        }
        pods.iter().map(|pod| Mount::new(&self.kubelet, &self.socket, pod, "tls")).collect()
    }

    async fn one_by_one(&self, options: Options<'_>) -> String {
        let (mounts, mut times) = (self.prepare(ONE_BY_ONE, options).await, Vec::new());
        for mount in &mounts {
            times.push(timed(mount.publish()).await);
        }
        join_all(mounts.iter().map(Mount::unpublish)).await;
        format!("{:.2?}", percentile(times, 50))
    }

    async fn deleting(&self) -> String {
        let mounts = self.prepare(5, &[LISTENER]).await;
        let mut times = Vec::new();
        for mount in &mounts {
            self.sandbox.pods().delete(&mount.request.volume_context["csi.storage.k8s.io/pod.name"]).await;
            times.push(timed(mount.publish()).await);
        }
        format!("{:.0?}, worst of 5", percentile(times, 100))
    }
}

async fn at_once(mounts: &[Mount]) -> Duration {
    let time = timed(join_all(mounts.iter().map(Mount::publish))).await;
    join_all(mounts.iter().map(Mount::unpublish)).await;
    time
}

async fn pods(crowded: &Sandbox) {
    // The Pods of the calls above have gone with their node, and Kubernetes is still clearing up after them.
    let is_ours = |volume: &Value| volume["spec"]["claimRef"]["namespace"] == *crowded.namespace;
    until("the old volumes to go", async || !crowded.cluster.all(PERSISTENT_VOLUME).list().await.iter().any(is_ours))
        .await;
    let sandbox = Sandbox::new().await;
    let kinds: [fn(PodSpec) -> PodSpec; 3] =
        [|pod| pod, |pod| pod.inline("tls", &[("scope", "node,service=web")]), |pod| pod.claim("tls", &[SCOPE])];
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..3 {
        for (kind, times) in kinds.iter().zip(&mut times) {
            until_keys_are_ready(&sandbox).await;
            let create = join_all((0..PODS).map(|_| sandbox.create(kind(PodSpec::new(unique("web"))))));
            times.push(timed(futures::future::join(create, until_running(&sandbox, PODS))).await);
            sandbox.pods().delete_all().await;
            until("the Pods to go", async || sandbox.pods().list().await.is_empty()).await;
        }
    }
    let [floor, inline, claims] = times.map(|times| percentile(times, 50));
    for (kind, time, target) in [("inline", inline, "1.15×"), ("claims", claims, "1.5×")] {
        let measured = format!("{time:.2?}, {:.2}×", time.div_duration_f64(floor));
        row(
            format_args!("30 Pods to Running, {kind}, median of 3"),
            measured,
            format!("{floor:.2?}, no volume"),
            target,
        );
    }

    sandbox.provide_listener_claim().await;
    let pod = sandbox.create(PodSpec::new("late").with_listener().claim("tls", &[LISTENER])).await;
    // The lateness is what is measured.
    tokio::time::sleep(Duration::from_secs(18)).await;
    let late =
        timed(futures::future::join(sandbox.give_addresses(&pod, &["web.example"]), until_running(&sandbox, 1))).await;
    row("Running after an address that came 18 s late", format!("{late:.2?}"), "", "2 s");
}

/// By a watch, since polling would load the API server that is being measured.
async fn until_running(sandbox: &Sandbox, count: usize) {
    let pods = watcher(
        Api::<Pod>::namespaced(sandbox.cluster.client.clone(), &sandbox.namespace),
        watcher::Config::default().fields("status.phase=Running"),
    );
    let (mut pods, mut running) = (std::pin::pin!(pods.applied_objects()), std::collections::HashSet::new());
    while running.len() < count {
        running.extend(pods.next().await.and_then(|pod| pod.ok()?.metadata.name));
    }
}

async fn until_keys_are_ready(sandbox: &Sandbox) {
    let csi_node = Workload::new(&sandbox.cluster, "csi-node");
    let is_stocked = async || {
        csi_node.metric("keyrail_ready_keys").await.iter().all(|keys| *keys >= 128.0).then_some(()).context("not yet")
    };
    eventually_within(LONG, "the nodes' keys", is_stocked).await;
}

fn time_of<T>(work: impl FnOnce() -> T) -> Duration {
    let start = std::time::Instant::now();
    std::hint::black_box(work());
    start.elapsed()
}

fn key(key_type: KeyType) -> String {
    format!(
        "{:.2?}, a key",
        percentile((0..ONE_BY_ONE).map(|_| time_of(|| PrivateKey::generate(key_type))).collect(), 50)
    )
}

fn keys_on_all_cores() -> Duration {
    let (cores, made) =
        (std::thread::available_parallelism().map_or(1, usize::from), std::sync::atomic::AtomicUsize::new(0));
    let make = || {
        while made.fetch_add(1, std::sync::atomic::Ordering::Relaxed) < BURST {
            drop(PrivateKey::generate(KeyType::Rsa2048));
        }
    };
    time_of(|| std::thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(make)))))
}

fn signature() -> Result<Duration> {
    let now = jiff::Timestamp::now();
    let ca = Authority::generate("floor", KeyType::Rsa2048, now, now)?;
    let leaf = Leaf {
        public_key: &ca.key().public_key(),
        common_name: "a",
        domain_components: &[],
        addresses: &[],
        usage: Usage::Both,
        now,
        not_after: now,
    };
    Ok(percentile((0..ONE_BY_ONE).map(|_| time_of(|| ca.sign(&leaf))).collect(), 50))
}
