//! Takes over from secret-operator and the Secrets Store CSI Driver.
//!
//! The plan follows from what is in the cluster, so a second run goes on where the first one
//! stopped.

mod backup;
mod classes;
mod helm;
mod overlay;
mod plan;
mod predecessor;
mod rehearsal;
mod wait;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use keyrail_volume::duration;
use serde::Serialize;
use tokio::time::Instant;

use self::{
    overlay::{Overlay, Part},
    plan::{Plan, Step},
};
use crate::{
    cluster::Cluster,
    output::{self, Finding, Format, Report, State},
};

#[derive(clap::Args)]
pub struct MigrateFlags {
    /// Your overlay. With the component secrets-store, the Secrets Store CSI Driver is replaced too
    #[arg(short, long, value_name = "DIRECTORY")]
    kustomize: PathBuf,
    /// Where to save the CAs, with their keys [default: keyrail-cas-TIME.json]
    #[arg(long, value_name = "FILE")]
    save_cas: Option<PathBuf>,
    /// Carry out the plan
    #[arg(short, long)]
    yes: bool,
    /// How long to wait at each step
    #[arg(long, default_value = "5m", value_parser = duration::parse)]
    timeout: Duration,
}

#[derive(Serialize)]
struct Migration {
    steps: Vec<Finding>,
    /// What is left to the user.
    remaining: Vec<Finding>,
}

impl Report for Migration {
    fn text(&self) -> String {
        format!(
            "{}\n{}",
            output::findings("STEP", &self.steps),
            output::findings("LEFT TO YOU", &self.remaining)
        )
    }

    fn is_well(&self) -> bool {
        !self
            .steps
            .iter()
            .chain(&self.remaining)
            .any(Finding::is_fault)
    }
}

pub async fn migrate(cluster: &Cluster, flags: &MigrateFlags, output: Format) -> Result<bool> {
    let plan = Plan::build(
        cluster,
        Overlay::render(&flags.kustomize).await?,
        flags.save_cas.clone(),
    )
    .await?;
    let (steps, findings): (Vec<_>, _) = plan.steps().into_iter().unzip();
    let mut migration = Migration {
        steps: findings,
        remaining: plan.remaining(),
    };
    if !flags.yes || !migration.is_well() {
        let is_well = output.print(&migration)?;
        let next = if is_well {
            "run this again with --yes"
        } else {
            "mend what is stuck first"
        };
        anstream::eprintln!("\nNothing was changed: {next}.");
        return Ok(is_well);
    }
    anstream::eprintln!("{}", output::findings("LEFT TO YOU", &migration.remaining));
    for (step, finding) in steps.into_iter().zip(&mut migration.steps) {
        anstream::eprintln!("{}: {}", finding.subject, finding.detail);
        let (start, stopped) = (Instant::now(), || {
            format!(
                "stopped at `{}`. Running this again is safe",
                finding.subject
            )
        });
        perform(cluster, &plan, step, flags.timeout)
            .await
            .with_context(stopped)?;
        finding.state = State::Ok;
        finding.detail = format!(
            "{} ({:.1} s)",
            finding.detail,
            start.elapsed().as_secs_f32()
        );
    }
    // A class or a Pod may have been in trouble before, so that is shown and not waited for.
    migration
        .remaining
        .extend(wait::health(cluster, flags.timeout).await?);
    output.print(&migration)
}

async fn perform(cluster: &Cluster, plan: &Plan, step: Step, time_limit: Duration) -> Result<()> {
    let overlay = &plan.overlay;
    match step {
        Step::Save => plan.backup.save(),
        Step::Rehearse => rehearsal::run(cluster, overlay, time_limit).await,
        Step::Keep => {
            plan.backup.keep(cluster).await?;
            for release in &plan.releases {
                release.keep(cluster).await?;
            }
            Ok(())
        }
        Step::Servers => {
            // With a predecessor, the rehearsal has applied these already.
            if plan.predecessors.is_empty() {
                overlay.apply(cluster, Part::Prerequisites).await?;
            }
            for old in &plan.predecessors {
                old.stop_controllers(cluster).await?;
            }
            overlay.apply(cluster, Part::Servers).await?;
            wait::servers(cluster, overlay, time_limit).await
        }
        Step::Policies => {
            for gap in plan.gaps.of_classes() {
                classes::close(cluster, gap).await?;
            }
            Ok(())
        }
        Step::Nodes => {
            try_join_all(
                plan.predecessors
                    .iter()
                    .map(|old| old.stop_drivers(cluster, time_limit)),
            )
            .await?;
            overlay.apply(cluster, Part::Nodes).await?;
            wait::drivers(cluster, time_limit).await
        }
    }
}
