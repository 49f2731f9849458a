//! Who used the cores, which the control plane, the nodes and the benchmark all share.

use std::{
    collections::{BTreeMap, HashMap},
    fmt, fs,
    time::Duration,
};

use anyhow::ensure;

use crate::eventually_within;

/// `/proc` counts in hundredths of a second on every Linux.
const TICK: Duration = Duration::from_millis(10);

/// CPU time by program. What a process's ended children used counts as its own.
#[derive(Default)]
pub struct CpuTimes(BTreeMap<String, Duration>);

impl CpuTimes {
    /// Adds what every process uses during `work`.
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let (before, done) = (ticks_by_process(), work.await);
        for (process, ticks) in ticks_by_process() {
            let used = ticks.saturating_sub(before.get(&process).copied().unwrap_or(0));
            *self.0.entry(process.1).or_default() += TICK * used;
        }
        done
    }

    /// How many cores each of `programs` uses over the coming `window`.
    pub async fn cores<const N: usize>(programs: [&str; N], window: Duration) -> [f64; N] {
        let mut cpu = Self::default();
        cpu.during(tokio::time::sleep(window)).await;
        programs.map(|it| cpu.of(it).div_duration_f64(window))
    }

    /// What one process has used since its start.
    pub fn of_process(id: u32) -> Duration {
        let its = ticks_by_process().into_iter().filter(|it| it.0.0 == id);
        TICK * its.map(|it| it.1).sum()
    }

    pub fn of(&self, program: &str) -> Duration {
        self.0.get(program).copied().unwrap_or_default()
    }

    pub fn per(self, rounds: usize) -> Self {
        Self(
            self.0
                .into_iter()
                .map(|(program, time)| (program, time / rounds as u32))
                .collect(),
        )
    }
}

/// The total, and the programs that used a fiftieth of it or more.
impl fmt::Display for CpuTimes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total: Duration = self.0.values().sum();
        let mut large: Vec<_> = self
            .0
            .iter()
            .filter(|(_, time)| **time > total / 50)
            .collect();
        large.sort_by_key(|(_, time)| std::cmp::Reverse(**time));
        let parts: Vec<_> = large
            .iter()
            .map(|(program, time)| format!("{program} {time:.1?}"))
            .collect();
        write!(f, "{total:.1?}: {}", parts.join(", "))
    }
}

fn ticks_by_process() -> HashMap<(u32, String), u32> {
    let read = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        let (program, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
        let ticks = fields
            .split_whitespace()
            .skip(11)
            .take(4)
            .filter_map(|ticks| ticks.parse::<u32>().ok());
        Some(((pid, program.to_owned()), ticks.sum()))
    };
    fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(read)
        .collect()
}

/// Waits until the machine uses under half a core, so that what is measured next does not pay for
/// what came before.
pub async fn until_idle() {
    const WINDOW: Duration = Duration::from_millis(500);
    let busy = || {
        let stat = fs::read_to_string("/proc/stat").unwrap();
        TICK * stat
            .split_whitespace()
            .skip(1)
            .take(3)
            .map(|ticks| ticks.parse::<u32>().unwrap())
            .sum()
    };
    eventually_within(
        Duration::from_secs(600),
        "the machine to be idle",
        async || {
            let before = busy();
            tokio::time::sleep(WINDOW).await;
            ensure!(
                busy() - before < WINDOW / 2,
                "something else uses its cores: end that, and run this again"
            );
            Ok(())
        },
    )
    .await;
}
