//! What a migration waits for between its steps.

use std::{collections::HashSet, time::Duration};

use anyhow::{Result, ensure};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, Pod},
    storage::v1::CSINode,
};
use keyrail_volume::DRIVER;
use kube::{ResourceExt, api::ListParams};
use tokio::time::{Instant, sleep};

use super::overlay::Overlay;
use crate::{
    cluster::{Cluster, is_ready, node_of},
    doctor,
    output::Finding,
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// For the replicas that are still starting, their Leases, and the webhooks' CAs.
const SETTLING_TIME: Duration = Duration::from_secs(60);

/// Retries `check` until it passes, or returns its last error when time is up.
pub async fn until(time_limit: Duration, mut check: impl AsyncFnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    loop {
        match check().await {
            Err(_) if start.elapsed() < time_limit => sleep(POLL_INTERVAL).await,
            outcome => return outcome,
        }
    }
}

/// A node that is down must not hold up the others. Read once for a step, since a list of all Nodes
/// is large.
pub struct DownNodes(HashSet<String>);

impl DownNodes {
    pub async fn read(cluster: &Cluster) -> Result<Self> {
        let is_down = |node: &&Node| {
            let mut conditions = node
                .status
                .iter()
                .flat_map(|status| status.conditions.iter().flatten());
            !conditions.any(|it| it.type_ == "Ready" && it.status == "True")
        };
        let nodes = cluster
            .list(cluster.all::<Node>(), ListParams::default().match_any())
            .await?;
        Ok(Self(
            nodes
                .iter()
                .filter(is_down)
                .map(ResourceExt::name_any)
                .collect(),
        ))
    }

    pub fn leave_out(&self, mut pods: Vec<Pod>) -> Vec<Pod> {
        pods.retain(|pod| node_of(pod).is_none_or(|node| !self.0.contains(node)));
        pods
    }
}

/// Waits for one ready Pod of each server, which is enough to serve.
pub async fn servers(cluster: &Cluster, overlay: &Overlay, time_limit: Duration) -> Result<()> {
    until(time_limit, async || {
        for name in overlay.servers().map(ResourceExt::name_any) {
            let pods = cluster.pods_of(&name, None).await?;
            ensure!(
                pods.iter().any(is_ready),
                "no {name} is ready: `kubectl keyrail doctor` says why"
            );
        }
        Ok(())
    })
    .await
}

pub async fn drivers(cluster: &Cluster, time_limit: Duration) -> Result<()> {
    let down = DownNodes::read(cluster).await?;
    until(time_limit, async || {
        let set = cluster
            .get(cluster.within::<DaemonSet>(&cluster.system), "csi-node")
            .await?
            .unwrap_or_default();
        let status = set.status.unwrap_or_default();
        let pods = cluster.pods_of("csi-node", None).await?;
        let has_all = usize::try_from(status.desired_number_scheduled)
            .is_ok_and(|it| (1..=pods.len()).contains(&it));
        ensure!(
            has_all && status.observed_generation == set.metadata.generation,
            "csi-node lacks Pods"
        );
        let registered = cluster
            .list(cluster.all::<CSINode>(), ListParams::default().match_any())
            .await?;
        let registered = registered
            .iter()
            .filter(|node| node.spec.drivers.iter().any(|it| it.name == DRIVER));
        let registered: HashSet<_> = registered.map(ResourceExt::name_any).collect();
        for pod in down.leave_out(pods) {
            let serves =
                is_ready(&pod) && node_of(&pod).is_some_and(|node| registered.contains(node));
            ensure!(
                serves,
                "{} does not serve yet: `kubectl keyrail doctor` says why",
                pod.name_any()
            );
        }
        Ok(())
    })
    .await
}

/// What `doctor` still finds once Keyrail has had time to settle.
pub async fn health(cluster: &Cluster, time_limit: Duration) -> Result<Vec<Finding>> {
    let start = Instant::now();
    loop {
        let faults: Vec<_> = doctor::examine(cluster).await?.faults().collect();
        if faults.is_empty() || start.elapsed() > time_limit.min(SETTLING_TIME) {
            return Ok(faults);
        }
        sleep(POLL_INTERVAL * 4).await;
    }
}
