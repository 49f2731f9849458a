//! A long run with short lifetimes, churn and a hostile tenant, and no fault. It fails if a
//! certificate expires, or if a Pod's memory, descriptors or tasks grow.

use std::{
    cell::Cell,
    collections::BTreeSet,
    fs,
    panic::{AssertUnwindSafe, resume_unwind},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use jiff::Timestamp;
use keyrail_e2e::{
    PodSpec, Sandbox, Starts, Workload,
    endurance::{Logs, Quiet, churn, hostility},
    http_get,
    measure::{memory_mib, series},
    name,
    pod_certificate::{signing_class, source, until_signer},
    uid,
};
use keyrail_pki::Certificate;
use serde_json::json;

const SAMPLE_EVERY: Duration = Duration::from_secs(5);
/// Each figure's name, and by how much it may grow beyond a tenth.
const FIGURES: [(&str, f64); 3] = [("Data in MiB", 1.0), ("Descriptors", 4.0), ("Tasks", 4.0)];

#[derive(clap::Args)]
pub struct Flags {
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    minutes: u32,
    /// The size of each hostile input, in percent of the usual
    #[arg(long, default_value_t = 100)]
    percent: usize,
}

/// One of Keyrail's Pods. Its process must last through the run.
struct Subject {
    name: String,
    process: i32,
    /// `None` for NATS, which has no such page.
    admin_address: Option<String>,
    /// One series for each of [`FIGURES`].
    samples: [Vec<f64>; 3],
}

impl Subject {
    async fn sample(&mut self) -> Result<()> {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.process));
        let descriptors = descriptors
            .with_context(|| format!("{} has ended", self.name))?
            .count();
        self.samples[0].push(memory_mib(self.process, "RssAnon"));
        self.samples[1].push(descriptors as f64);
        if let Some(address) = &self.admin_address {
            let page = http_get(address, "/metrics").await?;
            let tasks = series(&page, "keyrail_tasks");
            ensure!(tasks > 0.0, "{} does not count its tasks", self.name);
            self.samples[2].push(tasks);
        }
        Ok(())
    }
}

/// One that the kubelet renews. Kubernetes allows none short enough for the quiet tenant.
struct PodCertificate {
    file: PathBuf,
    expiries: BTreeSet<Timestamp>,
}

impl PodCertificate {
    async fn start(sandbox: &Sandbox) -> Self {
        let class = signing_class(sandbox, json!({"podCertificates": {"renewAfter": "10m"}})).await;
        until_signer(sandbox, &class, "Signing").await;
        let pod = PodSpec::new("native").on("node1").projecting([source(
            &class,
            "tls",
            "ECDSAP256",
            3600,
        )]);
        let pod = sandbox.until_ready(&sandbox.create(pod).await).await;
        let volumes = format!("/var/lib/kubelet/pods/{}/volumes", uid(&pod));
        Self {
            file: format!("{volumes}/kubernetes.io~projected/tls/tls.crt").into(),
            expiries: BTreeSet::new(),
        }
    }

    fn sample(&mut self) -> Result<()> {
        let chain = Certificate::all_from_pem(&fs::read(&self.file)?)?;
        let expiry = chain.first().context("an empty chain")?.not_after();
        ensure!(
            Timestamp::now() < expiry,
            "the Pod certificate expired at {expiry}"
        );
        self.expiries.insert(expiry);
        Ok(())
    }

    fn renewals(&self) -> usize {
        self.expiries.len().saturating_sub(1)
    }
}

/// The lowest value in each sixth of a series. Bursts come and go, and a leak raises the floor.
fn floors(series: &[f64]) -> Option<[f64; 6]> {
    let sixth = |number| &series[number * series.len() / 6..(number + 1) * series.len() / 6];
    let lowest = (0..6).filter_map(|number| sixth(number).iter().copied().reduce(f64::min));
    Vec::from_iter(lowest).try_into().ok()
}

/// The first third is the warm-up, in which caches fill and heaps grow to the largest burst.
fn is_flat([_, _, warm, _, _, last]: [f64; 6], slack: f64) -> bool {
    last <= warm * 1.1 + slack
}

#[tokio::main]
pub async fn run(flags: Flags) -> Result<()> {
    let (sandbox, shared) = (Sandbox::new().await, Starts::new());
    let (quiet, mut hostile) = (Quiet::start(&shared).await, hostility::tenant().await);
    let mut pod_certificate = PodCertificate::start(&sandbox).await;
    let mut subjects = Vec::new();
    for workload in Workload::all(&sandbox.cluster).await {
        subjects.extend(workload.pods().await.iter().map(|pod| Subject {
            name: name(pod).to_owned(),
            process: Workload::process_of(pod).as_raw_pid(),
            admin_address: (workload.name != "nats").then(|| Workload::admin_address(pod)),
            samples: Default::default(),
        }));
    }

    let (is_over, logs) = (Cell::new(false), Logs::default());
    let end = Instant::now() + Duration::from_secs(60) * flags.minutes;
    let sampling = async {
        while Instant::now() < end {
            for subject in &mut subjects {
                subject.sample().await?;
            }
            pod_certificate.sample()?;
            logs.check();
            tokio::time::sleep(SAMPLE_EVERY).await;
        }
        anyhow::Ok(())
    };
    let living = async {
        while Instant::now() < end {
            quiet.live_through_calm().await;
        }
        is_over.set(true);
    };
    let tenants = async {
        Ok(tokio::join!(
            living,
            churn::run(&sandbox, &shared, &quiet.classes, &logs, 1, &is_over),
            hostility::hurt(&mut hostile, 1, flags.percent, &is_over),
            quiet.watch(&is_over),
        ))
    };
    // The figures of a run that fails late are still worth having.
    let outcome = AssertUnwindSafe(async { tokio::try_join!(sampling, tenants) })
        .catch_unwind()
        .await;
    let growing = report(&subjects);
    let ((), ((), pods, hurt, (renewals, expired))) =
        outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
    println!("{} Pods came and went, beside {hurt}", pods.len());
    println!(
        "{renewals} quiet certificates were renewed, and {} expired",
        expired.len()
    );
    println!(
        "The Pod certificate was renewed {} times",
        pod_certificate.renewals()
    );
    ensure!(
        expired.is_empty(),
        "these certificates expired: {expired:?}"
    );
    let broken = shared.so_far();
    ensure!(
        broken.is_empty(),
        "these Pods found their files missing, mismatched or untrusted: {broken:?}"
    );
    ensure!(growing.is_empty(), "these grew: {growing:?}");
    Ok(())
}

/// Prints each figure's floors and peak, and returns those that grew.
fn report(subjects: &[Subject]) -> Vec<String> {
    let mut growing = Vec::new();
    println!(
        "| The lowest in each sixth, and the peak | {} |",
        FIGURES.map(|it| it.0).join(" | ")
    );
    println!("| --- | --- | --- | --- |");
    for subject in subjects {
        print!("| {} |", subject.name);
        for (series, (figure, slack)) in subject.samples.iter().zip(FIGURES) {
            let Some(floors) = floors(series) else {
                print!(" |");
                continue;
            };
            let peak = series.iter().copied().fold(0.0, f64::max);
            print!(" {:.1?}, {peak:.1} |", floors);
            growing
                .extend((!is_flat(floors, slack)).then(|| format!("{}: {figure}", subject.name)));
        }
        println!();
    }
    growing
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rising_floor_is_growth_and_a_burst_or_a_warm_up_is_not() {
        for (series, expected) in [
            ([10.0, 10.0, 10.0, 10.0, 90.0, 11.0], true),
            ([1.0, 20.0, 20.0, 50.0, 21.0, 20.0], true),
            ([10.0, 12.0, 14.0, 16.0, 18.0, 20.0], false),
        ] {
            assert_eq!(
                is_flat(floors(&series).unwrap(), 1.0),
                expected,
                "{series:?}"
            );
        }
        assert_eq!(floors(&[]), None);
    }
}
