//! What the benchmarks share.

use std::{
    fmt::Display,
    fs,
    time::{Duration, Instant},
};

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

pub fn resident_mib(process: impl Display) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

/// A series that has no sample yet is zero.
pub fn series(page: &str, name: &str) -> f64 {
    page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0.0)
}
