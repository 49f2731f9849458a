//! What the benchmarks share.

mod cpu;

use std::{
    fmt::Display,
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use keyrail_kube::Mirror;
use serde_json::Value;
use tokio::time::timeout;

pub use self::cpu::{CpuTimes, until_idle};
use crate::{Workload, text};

pub fn heading(subject: &str) {
    println!("| {subject} | Measured | Floor | Target |\n| --- | --- | --- | --- |");
}

pub fn row(what: impl Display, measured: impl Display, floor: impl Display, target: &str) {
    println!("| {what} | {measured} | {floor} | {target} |");
}

pub async fn timed(work: impl Future) -> Duration {
    let start = Instant::now();
    work.await;
    start.elapsed()
}

pub fn percentile(mut times: Vec<Duration>, percent: usize) -> Duration {
    times.sort();
    times[(times.len() * percent).div_ceil(100).saturating_sub(1)]
}

/// The median and the 99th percentile, or the worst of too few for that.
pub fn median_and_tail(times: &[Duration]) -> String {
    let [median, tail] = [50, 99].map(|percent| percentile(times.to_vec(), percent));
    let name = if times.len() < 100 {
        "worst"
    } else {
        "99th percentile"
    };
    format!("{median:.2?}, {name} of {} {tail:.2?}", times.len())
}

pub fn resident_mib(process: impl Display) -> f64 {
    memory_mib(process, "VmRSS")
}

/// One of the sizes in `/proc/<pid>/status`.
pub fn memory_mib(process: impl Display, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
        .unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

/// The same for the largest of a workload's Pods.
pub async fn largest_mib(workload: &Workload, field: &str) -> f64 {
    let size = |pod| memory_mib(Workload::process_of(pod).as_raw_pid(), field);
    workload.pods().await.iter().map(size).fold(0.0, f64::max)
}

/// The memory limit of a Pod's first container.
pub fn limit_mib(pod: &Value) -> u64 {
    let limit = text(&pod["spec"]["containers"][0]["resources"]["limits"]["memory"]);
    let (number, unit) = limit.split_at(limit.len() - 2);
    number.parse::<u64>().unwrap() << if unit == "Gi" { 10 } else { 0 }
}

/// The sum of the series that begin with `name`, which is a metric's name and perhaps its first
/// labels. With no sample yet, that is zero.
pub fn series(page: &str, name: &str) -> f64 {
    let start = name.trim_end_matches('}');
    let value = |line: &str| {
        let rest = line
            .strip_prefix(start)
            .filter(|it| it.starts_with([' ', '{', ',', '}']))?;
        rest.rsplit(' ').next()?.parse::<f64>().ok()
    };
    page.lines().filter_map(value).sum()
}

/// Looks at each change, because the wait is what is measured.
pub async fn until_mirror<V: Send + Sync + 'static>(
    mirror: &Mirror<V>,
    holds: impl Fn() -> bool,
) -> Result<()> {
    let mut changes = mirror.changes();
    let wait = async {
        while !holds() {
            changes.any().await;
        }
    };
    timeout(Duration::from_secs(600), wait)
        .await
        .context("it did not happen")
}
