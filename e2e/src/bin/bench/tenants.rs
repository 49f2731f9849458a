//! Measures a neighbour's mounts, and each binary's memory, beside a hostile tenant.

use std::{
    cell::Cell,
    collections::BTreeMap,
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use keyrail_e2e::{
    Mount, PodSpec, Sandbox, Workload,
    hostile::{Input, Tenant, declaring, mount_on_node1, take_down},
    measure::{limit_mib, percentile, timed},
    uid, unique,
};
use keyrail_volume::DRIVER;
use serde_json::Value;

const TARGET: Duration = Duration::from_secs(1);
/// A modest neighbour. Each mount has a new RSA key.
const MOUNT_EVERY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Flags {
    /// The size of each input, in percent of the usual
    #[arg(long, default_value_t = 1000)]
    percent: usize,
    /// For how many seconds to go on measuring once an input is in place
    #[arg(long, default_value_t = 20)]
    seconds: u64,
    /// [default: all]
    inputs: Vec<Input>,
}

/// A container's memory, as the kernel counts it against the limit. That includes the tmpfs pages
/// that it wrote.
struct Container {
    binary: String,
    cgroup: String,
    limit_mib: u64,
}

impl Container {
    fn of(binary: &str, pod: &Value) -> Result<Self> {
        let groups = fs::read_to_string(format!(
            "/proc/{}/cgroup",
            Workload::process_of(pod).as_raw_pid()
        ))?;
        // Inside the dev cluster, the parent of containerd's own cgroup is mounted as the root.
        let path = |controller| {
            groups
                .lines()
                .find_map(|line| Some(line.split_once(controller)?.1.split_once("/k8s.io/")?.1))
        };
        let cgroup = match path(":memory:") {
            Some(path) => format!("/sys/fs/cgroup/memory/k8s.io/{path}"),
            None => format!(
                "/sys/fs/cgroup/k8s.io/{}",
                path("0::").context("it has no memory cgroup")?
            ),
        };
        Ok(Self {
            binary: binary.to_owned(),
            cgroup,
            limit_mib: limit_mib(pod),
        })
    }

    fn used_mib(&self) -> Result<u64> {
        let read = |file| fs::read_to_string(format!("{}/{file}", self.cgroup));
        Ok(read("memory.current")
            .or_else(|_| read("memory.usage_in_bytes"))?
            .trim()
            .parse::<u64>()?
            >> 20)
    }
}

#[tokio::main]
pub async fn run(flags: Flags) -> Result<()> {
    let (neighbour, mut tenant) = (Sandbox::new().await, Tenant::new().await);
    let (mut containers, mut before) = (Vec::new(), Vec::new());
    for workload in Workload::all(&neighbour.cluster).await {
        let pods = workload.pods().await;
        for pod in &pods {
            containers.push(Container::of(&workload.name, pod)?);
        }
        before.push((starts(&pods), workload));
    }
    let pod = neighbour
        .create(declaring(
            PodSpec::new(unique("neighbour")).inline("tls", &[]),
        ))
        .await;
    let mount = mount_on_node1(&neighbour.until_ready(&pod).await, "tls", DRIVER);

    println!(
        "| Beside | Its volumes mounted | Neighbour's mounts | Median | Worst | Nearest to its limit |"
    );
    println!("| --- | --- | --- | --- | --- | --- |");
    let (mut peaks, mut slowest) = (BTreeMap::new(), Duration::ZERO);
    for input in if flags.inputs.is_empty() {
        Input::value_variants()
    } else {
        &flags.inputs
    } {
        let end = Cell::new(None);
        let goes_on = || end.get().is_none_or(|end| Instant::now() < end);
        let hurt = async {
            tenant.apply(*input, flags.percent).await;
            end.set(Some(Instant::now() + Duration::from_secs(flags.seconds)));
        };
        let ((), times, used) = tokio::join!(
            hurt,
            time_mounts(&mount, goes_on),
            watch_memory(&containers, goes_on)
        );
        let (times, used) = (times?, used?);
        let (fullest, mib) = used
            .iter()
            .max_by_key(|(container, mib)| mib * 1000 / container.limit_mib)
            .context("Keyrail is not installed")?;
        let (median, worst) = (
            percentile(times.clone(), 50),
            percentile(times.clone(), 100),
        );
        println!(
            "| {input:?} | {} of {} | {} | {median:.0?} | {worst:.0?} | {}, {mib} of {} MiB |",
            tenant.mounted(),
            tenant.mounts.len(),
            times.len(),
            fullest.binary,
            fullest.limit_mib
        );
        for (container, mib) in used {
            let peak = peaks
                .entry((&container.binary, container.limit_mib))
                .or_insert(0);
            *peak = mib.max(*peak);
        }
        slowest = slowest.max(worst);
        tenant.withdraw().await;
    }
    println!("\n| Binary | Peak (MiB) | Limit (MiB) |\n| --- | --- | --- |");
    peaks
        .iter()
        .for_each(|((binary, limit), peak)| println!("| {binary} | {peak} | {limit} |"));
    for (before, workload) in before {
        ensure!(
            starts(&workload.pods().await) == before,
            "{} has restarted",
            workload.name
        );
    }
    ensure!(slowest < TARGET, "a neighbour's mount took {slowest:.1?}");
    Ok(())
}

fn starts(pods: &[Value]) -> Vec<(String, Value)> {
    pods.iter()
        .map(|pod| {
            (
                uid(pod).to_owned(),
                pod["status"]["containerStatuses"][0]["restartCount"].clone(),
            )
        })
        .collect()
}

/// Each on a task of its own, so that the tenant's work in this process is not timed with it.
async fn time_mounts(mount: &Mount, goes_on: impl Fn() -> bool) -> Result<Vec<Duration>> {
    let mut times = Vec::new();
    while goes_on() {
        let round = tokio::time::sleep(MOUNT_EVERY);
        fs::create_dir_all(
            mount
                .volume
                .0
                .parent()
                .context("the target has no parent")?,
        )?;
        let timed_mount = mount.clone();
        times.push(tokio::spawn(timed(async move { timed_mount.publish().await })).await?);
        tokio::join!(take_down(mount), round);
    }
    Ok(times)
}

async fn watch_memory(
    containers: &[Container],
    goes_on: impl Fn() -> bool,
) -> Result<Vec<(&Container, u64)>> {
    let mut peaks: Vec<_> = containers.iter().map(|container| (container, 0)).collect();
    while goes_on() {
        for (container, peak) in &mut peaks {
            *peak = container
                .used_mib()
                .map_err(|error| error.context(format!("{} has ended", container.binary)))?
                .max(*peak);
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(peaks)
}
