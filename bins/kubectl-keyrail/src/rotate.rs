//! Asks for a CA rotation, and follows it in the class's status.

mod dry_run;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use keyrail_api::secret_class::{
    Backend, ROTATE_CA, ROTATE_CA_WITHIN, RotationPhase, RotationStatus, SecretClass,
};
use keyrail_volume::{
    ObjectName,
    duration::{self, Spelled},
};
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    cluster::Cluster,
    output::{self, Format, Report},
    target::Type,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const TAKEN_UP_WITHIN: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct RotateFlags {
    /// NAME or secretclass/NAME
    #[arg(value_parser = class_name)]
    class: ObjectName,
    /// Finish within this time, such as 2h, by restarting Pods early
    #[arg(long, value_parser = duration::parse)]
    within: Option<Duration>,
    /// Return once the rotation has begun
    #[arg(long)]
    no_wait: bool,
    /// Change nothing, and count the Pods that it would reach
    #[arg(long, value_name = "STRATEGY", num_args = 0..=1, require_equals = true, default_value = "none",
        default_missing_value = "client", hide_default_value = true)]
    dry_run: DryRun,
}

/// kubectl's values. Both of the last two do the same here.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DryRun {
    None,
    Client,
    Server,
}

fn class_name(text: &str) -> Result<ObjectName, String> {
    let name = match text.split_once('/') {
        Some((kind, name)) if Type::parse(kind) == Some(Type::SecretClass) => name,
        _ => text,
    };
    ObjectName::typed(name).map_err(|fix| fix.to_string())
}

impl Report for RotationStatus {
    fn text(&self) -> String {
        let mut text = format!("{:?}: {}\n", self.phase, self.message);
        let (lagging, more) = self.lagging();
        text.extend(
            lagging
                .iter()
                .map(|it| format!("  {}\n", output::plain(it))),
        );
        text.extend((self.is_late() && more > 0).then(|| format!("  and {more} more\n")));
        text
    }

    fn is_well(&self) -> bool {
        self.phase != RotationPhase::Refused && !self.is_late()
    }
}

pub async fn rotate(cluster: &Cluster, flags: &RotateFlags, output: Format) -> Result<bool> {
    let (name, within, wait) = (&flags.class, flags.within, !flags.no_wait);
    let fetch = async || {
        cluster
            .get(cluster.all::<SecretClass>(), name.as_str())
            .await?
            .with_context(|| format!("there is no SecretClass {name}"))
    };
    let class = fetch().await?;
    let (is_generated, is_under_vault) = match &class.spec.backend {
        Backend::AutoTls(it) => (it.ca.auto_generate, it.ca.vault.is_some()),
        _ => (false, false),
    };
    ensure!(
        is_generated || is_under_vault,
        "SecretClass {name} has no generated CA: add a successor to a supplied CA's Secret yourself"
    );
    let is_worth_waiting_for = |it: &RotationStatus| {
        !matches!(it.phase, RotationPhase::Complete | RotationPhase::Refused) && !it.is_late()
    };
    // To run this again after Ctrl-C must not start a second rotation.
    let status = class.status.as_ref();
    let under_way = status
        .and_then(|status| status.rotation.clone())
        .filter(|it| it.is_under_way() && within.is_none());
    if flags.dry_run != DryRun::None {
        let forecast = dry_run::forecast(cluster, &class, within, under_way.is_some()).await?;
        return output.print(&forecast);
    }
    let request = match under_way {
        Some(under_way) => under_way.request,
        None => {
            let request = jiff::Timestamp::now().to_string();
            let annotations = json!({ROTATE_CA: request, ROTATE_CA_WITHIN: within.map(|time| Spelled(time).to_string())});
            let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
            cluster
                .call(cluster.all::<SecretClass>().patch_metadata(
                    name.as_str(),
                    &PatchParams::default(),
                    &patch,
                ))
                .await?;
            request
        }
    };
    let (asked, mut shown) = (Instant::now(), None);
    loop {
        let class = fetch().await?;
        ensure!(
            class
                .metadata
                .annotations
                .unwrap_or_default()
                .get(ROTATE_CA)
                == Some(&request),
            "someone has asked for another rotation"
        );
        match class
            .status
            .and_then(|status| status.rotation)
            .filter(|it| it.request == request)
            // Under Vault, it waits for someone to make a root, and the status says so.
            .filter(|it| is_under_vault || it.phase != RotationPhase::Requested)
        {
            Some(now) if shown.as_ref() != Some(&now.message) => {
                let is_well = output.print(&now)?;
                if !wait || !is_worth_waiting_for(&now) {
                    return Ok(is_well);
                }
                shown = Some(now.message);
            }
            Some(_) => {}
            None => ensure!(
                asked.elapsed() < TAKEN_UP_WITHIN,
                "no issuer has taken it up yet, and the request stays: try `kubectl keyrail doctor`"
            ),
        }
        sleep(POLL_INTERVAL).await;
    }
}
