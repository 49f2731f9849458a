//! Simulated nodes on the real bus, and their Pods in the real API server. `cargo xtask bench --of scale` runs it.
//!
//! It leaves its objects behind, because to stop the cluster is much quicker than to delete them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Parser;
use futures::{StreamExt, future::join_all, stream};
use keyrail_bus::{
    Bus, BusFlags, Identity,
    issue::{Issue, Verdict},
};
use keyrail_e2e::{
    FakeNode, Mount, PodSpec, Sandbox, Workload, eventually,
    measure::{heading, percentile, resident_mib, row, series, timed},
    name, uid, unique, until,
};
use keyrail_pki::{KeyType, PrivateKey, PublicKey};
use keyrail_runtime::Server;
use keyrail_volume::PodId;

const NAMESPACES: usize = 20;
const SAMPLES: usize = 40;
const PATIENCE: Duration = Duration::from_secs(10);
const SCOPE: (&str, &str) = ("scope", "node,service=web");
const ISSUED: &str = "keyrail_issuer_verdicts_total{verdict=\"issued\"}";

#[derive(Parser)]
struct Flags {
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(2..))]
    nodes: u16,
    /// Measured at a tenth of this, and then at this
    #[arg(long, default_value_t = 20)]
    pods_per_node: usize,
}

/// A connection and a token, which is all that the issuer sees of a node.
struct Node {
    name: String,
    bus: Bus,
    token: String,
}

impl Node {
    async fn ask(&self, pod: &PodId, key: &PublicKey) -> Result<bool> {
        let question = Issue {
            token: self.token.as_str().into(),
            pod: pod.clone(),
            volume: "tls".parse()?,
            public_key: Some(key.clone()),
            pod_is_deleting: false,
            is_renewal: false,
            pod_has_ips: false,
            check: None,
        };
        Ok(matches!(self.bus.ask_sealed(&question, PATIENCE).await?, Verdict::Issued(_)))
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let flags = Flags::parse();
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: files.maximum, ..files },
    )?;
    let sandboxes = join_all((0..NAMESPACES).map(|_| Sandbox::new())).await;
    let (cluster, key) = (&sandboxes[0].cluster, PrivateKey::generate(KeyType::Rsa2048)?.public_key());
    let (mut probe, issuers) = (FakeNode::without_driver(cluster).await, Workload::new(cluster, "issuer"));
    probe.start_driver_with(&["--log-level=info", "--ready-keys=128"]).await;
    let connect = async |_| {
        let (name, bus_credentials) = (unique("simulated"), probe.root.path().join("bus"));
        let flags = BusFlags { bus_url: cluster.bus_url().parse().ok(), bus_credentials, bus_tls: None };
        anyhow::Ok(Node {
            token: FakeNode::register(cluster, &name).await.1,
            name,
            bus: Bus::connect(Identity::CsiNode, flags, &Server::default()).await?,
        })
    };
    let nodes: Vec<_> = stream::iter(0..flags.nodes)
        .map(connect)
        .buffered(16)
        .collect::<Vec<_>>()
        .await
        .into_iter()
        .collect::<Result<_>>()?;
    let place = async |number: usize| {
        let (sandbox, node) = (&sandboxes[number % NAMESPACES], &nodes[number % nodes.len()]);
        let pod = sandbox.create(PodSpec::new(format!("web-{number}")).on(&node.name).inline("tls", &[SCOPE])).await;
        anyhow::Ok(PodId { namespace: sandbox.namespace.parse()?, name: name(&pod).parse()?, uid: uid(&pod).parse()? })
    };

    heading(&format!("{} nodes", nodes.len()));
    let mut pods = Vec::new();
    for per_node in [(flags.pods_per_node / 10).max(1), flags.pods_per_node] {
        pods.extend(
            stream::iter(pods.len()..per_node * nodes.len())
                .map(&place)
                .buffered(32)
                .collect::<Vec<_>>()
                .await
                .into_iter()
                .collect::<Result<Vec<_>>>()?,
        );
        let times = mounts(&probe, &sandboxes[0]).await;
        let servers = async |name| {
            Workload::new(cluster, name)
                .pods()
                .await
                .iter()
                .map(|pod| resident_mib(Workload::process_of(pod).as_raw_nonzero()))
                .fold(0.0, f64::max)
        };
        row(
            format_args!("{} Pods: one mount, median", pods.len()),
            format!("{:.2?}", percentile(times, 50)),
            "",
            "flat",
        );
        row("A node's memory", format!("{:.1} MiB", resident_mib(probe.driver().id())), "", "flat");
        row(
            "The larger issuer / NATS server",
            format!("{:.0} / {:.0} MiB", servers("issuer").await, servers("nats").await),
            "",
            "150 MiB / none",
        );
    }

    let everyone = async || {
        let ask = async |(node, pod): (&Node, &PodId)| {
            eventually("a certificate", async || node.ask(pod, &key).await?.then_some(()).context("not yet")).await
        };
        timed(join_all(nodes.iter().zip(&pods).map(ask))).await
    };
    let (before, cold, warm) = (issuers.metric(ISSUED).await, everyone().await, everyone().await);
    let shares: Vec<_> =
        issuers.metric(ISSUED).await.iter().zip(before).map(|(now, before)| (now - before).to_string()).collect();
    row("Every node asks at once, tokens unknown / known", format!("{cold:.2?} / {warm:.2?}"), "", "");
    row("Certificates by each issuer", shares.join(" and "), "", "shared");

    let (mut served, mut refused) = (0, 0);
    let flood = stream::repeat(()).map(|()| nodes[1].ask(&pods[1], &key)).buffer_unordered(64).for_each(|outcome| {
        *(if outcome.unwrap_or(false) { &mut served } else { &mut refused }) += 1;
        async {}
    });
    let beside_it = async {
        let start = Instant::now();
        // Until its burst is used up.
        until("the noisy node to be held back", async || {
            issuers.metric("keyrail_issuer_verdicts_total{verdict=\"waiting\"}").await.iter().sum::<f64>() > 500.0
                || start.elapsed().as_secs() > 30
        })
        .await;
        mounts(&probe, &sandboxes[0]).await
    };
    let times = tokio::select! {
        times = beside_it => times,
        () = flood => Vec::new(),
    };
    let measured = format!(
        "{:.1?}, worst {:.1?}; the flood had {served} served and {refused} told to wait",
        percentile(times.clone(), 50),
        percentile(times, 100)
    );
    row("One mount beside a node with 64 questions always open", measured, "", "not starved");
    std::mem::forget(sandboxes);
    Ok(())
}

async fn mounts(node: &FakeNode, sandbox: &Sandbox) -> Vec<Duration> {
    until("ready keys", async || {
        series(&node.driver().get("/metrics").await, "keyrail_ready_keys") >= 2.0 * SAMPLES as f64
    })
    .await;
    let pods = join_all(
        (0..SAMPLES).map(|_| sandbox.create(PodSpec::new(unique("probe")).on(&node.name).inline("tls", &[SCOPE]))),
    )
    .await;
    let (mounts, mut times) = (pods.iter().map(|pod| node.mount(pod, "tls")).collect::<Vec<_>>(), Vec::new());
    for mount in &mounts {
        times.push(timed(mount.publish()).await);
    }
    join_all(mounts.iter().map(Mount::unpublish)).await;
    join_all(pods.iter().map(async |pod| sandbox.pods().delete_now(name(pod)).await)).await;
    times
}
