//! Simulated nodes on the real bus, and their Pods in the real API server.
//!
//! It leaves its objects behind, because to stop the cluster is much quicker than to delete them.

mod all_day;
mod fleet;
mod idle_classes;
mod node;
mod probe;

use std::{cell::Cell, mem::ManuallyDrop};

use anyhow::Result;
use futures::{StreamExt, future::join_all, stream};
use keyrail_e2e::{
    Cluster, Workload,
    measure::{
        CpuTimes, heading, largest_mib, median_and_tail, percentile, resident_mib, row, timed,
        until_idle,
    },
    until,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::{fleet::Fleet, probe::Probe};

const SCOPE: (&str, &str) = ("scope", "node,service=web");
const ISSUED: &str = "keyrail_issuer_verdicts_total{verdict=\"issued\"}";
const FLOOD: usize = 64;
/// One round is so short that a busy moment of the control plane decides it.
const ROUNDS: usize = 5;

#[derive(clap::Args)]
pub struct Flags {
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(2..))]
    nodes: u16,
    /// Measured at a tenth of this, and then at this
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..))]
    pods_per_node: u16,
}

#[tokio::main]
pub async fn run(flags: Flags) -> Result<()> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: files.maximum,
            ..files
        },
    )?;
    let cluster = Cluster::as_admin().await;
    crate::log_as_installed(&cluster).await;
    heading("Idle classes");
    idle_classes::measure().await;
    let probe = Probe::start().await;
    let mut fleet = ManuallyDrop::new(Fleet::connect(flags.nodes.into(), &probe.node).await?);

    heading(&format!("{} nodes", flags.nodes));
    for per_node in [(flags.pods_per_node / 10).max(1), flags.pods_per_node] {
        fleet
            .grow_to(usize::from(per_node) * usize::from(flags.nodes))
            .await?;
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            let mounts = probe.prepare().await;
            until_idle().await;
            times.extend(probe.time(&mounts).await);
        }
        row(
            format_args!("{} Pods: one mount", fleet.questions.len()),
            median_and_tail(&times),
            "",
            "flat",
        );
        row(
            "A node's memory",
            format!("{:.1} MiB", resident_mib(probe.node.driver().id())),
            "",
            "flat",
        );
        row(
            "The largest Pod of each, in MiB",
            memory(&cluster, "VmRSS").await,
            "",
            "issuer 150",
        );
    }

    let issuers = Workload::new(&cluster, "issuer");
    everyone_at_once(&fleet, &issuers).await;
    beside_a_flood("a node", &fleet, &[1], &probe).await;
    beside_a_flood("a namespace", &fleet, &fleet.of_one_namespace(), &probe).await;
    row(
        "The peak of each so far, in MiB",
        memory(&cluster, "VmHWM").await,
        "",
        "issuer 150",
    );
    all_day::measure(&cluster, &fleet, &probe).await?;
    row(
        "The peak of each, in MiB",
        memory(&cluster, "VmHWM").await,
        "",
        "issuer 150",
    );
    Ok(())
}

async fn memory(cluster: &Cluster, field: &str) -> String {
    let size = async |workload: &Workload| {
        format!(
            "{} {:.0}",
            workload.name,
            largest_mib(workload, field).await
        )
    };
    join_all(Workload::all(cluster).await.iter().map(size))
        .await
        .join(", ")
}

async fn everyone_at_once(fleet: &Fleet, issuers: &Workload) {
    for (what, each) in [
        ("tokens unknown", 1),
        ("tokens known", 1),
        ("for 5 Pods each", 5),
    ] {
        until_idle().await;
        let (before, mut cpu) = (issuers.metric(ISSUED).await, CpuTimes::default());
        let questions = (each * fleet.size()).min(fleet.questions.len());
        let time = cpu.during(timed(fleet.serve_first(questions))).await;
        until_idle().await;
        let after = issuers.metric(ISSUED).await;
        let shares: Vec<_> = after
            .iter()
            .zip(before)
            .map(|(after, before)| (after - before).to_string())
            .collect();
        let turned_away: f64 = issuers
            .metric("keyrail_bus_turned_away_total")
            .await
            .iter()
            .sum();
        let measured = format!(
            "{time:.2?}; the issuers signed {}, and have turned away {turned_away}",
            shares.join(" and ")
        );
        row(
            format_args!("Every node asks at once, {what}"),
            measured,
            "",
            "shared",
        );
        row("CPU for each of those", cpu.per(questions), "", "");
    }
}

/// The flood asks for the Pods with these numbers in turn, and never heeds the advice to wait.
async fn beside_a_flood(source: &str, fleet: &Fleet, pods: &[usize], probe: &Probe) {
    let (mounts, [served, refused, unanswered]) = (probe.prepare().await, [0; 3].map(Cell::new));
    until_idle().await;
    let flood = stream::iter(pods.iter().cycle()).for_each_concurrent(FLOOD, async |number| {
        let outcome = fleet
            .ask(*number)
            .await
            .map(|is_served| if is_served { &served } else { &refused });
        outcome.unwrap_or(&unanswered).update(|count| count + 1);
    });
    let beside_it = async {
        until("the flood to be in full flow", async || {
            served.get() + refused.get() > 10_000
        })
        .await;
        probe.time(&mounts).await
    };
    let times = tokio::select! {
        times = beside_it => times,
        () = flood => return,
    };
    let [median, worst] = [50, 100].map(|percent| percentile(times.clone(), percent));
    row(
        format_args!("One mount beside {source} with {FLOOD} questions always open"),
        format!(
            "{median:.1?}, worst {worst:.1?}; the flood had {} served, {} told to wait and {} unanswered",
            served.get(),
            refused.get(),
            unanswered.get()
        ),
        "",
        "not starved",
    );
}
