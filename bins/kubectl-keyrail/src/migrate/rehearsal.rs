//! Shows that every node can pull Keyrail's images and may run csi-node, while the old driver still
//! serves.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{
    ResourceExt,
    api::{DeleteParams, Patch, PatchParams},
};
use serde_json::{Value, json};

use super::{
    overlay::{Overlay, Part},
    wait::{self, DownNodes},
};
use crate::cluster::Cluster;

const NAME: &str = "keyrail-rehearsal";

/// csi-node's Pod without its volumes, and with a container for each image that only prints a
/// version.
fn daemon_set(overlay: &Overlay) -> Option<Value> {
    let mut spec = overlay.csi_node()?.data["spec"]["template"]["spec"].clone();
    let containers = overlay
        .workloads()
        .filter_map(|it| it.data["spec"]["template"]["spec"]["containers"].get(0));
    let images: BTreeSet<_> = containers
        .filter_map(|container| container["image"].as_str())
        .collect();
    let rights = spec["containers"][0]["securityContext"].clone();
    let container = |(n, image)| json!({"name": format!("pull-{n}"), "image": image, "args": ["--version"], "securityContext": rights});
    spec["containers"] = images.into_iter().enumerate().map(container).collect();
    (spec["volumes"], spec["automountServiceAccountToken"]) = (json!([]), false.into());
    let labels = json!({"app.kubernetes.io/name": NAME});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}});
    Some(
        json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": NAME}, "spec": spec}),
    )
}

pub async fn run(cluster: &Cluster, overlay: &Overlay, time_limit: Duration) -> Result<()> {
    overlay.apply(cluster, Part::Prerequisites).await?;
    let down = DownNodes::read(cluster).await?;
    let (sets, set) = (
        cluster.within::<DaemonSet>(&cluster.system),
        daemon_set(overlay).context("there is no csi-node")?,
    );
    cluster
        .call(sets.patch_metadata(NAME, &PatchParams::apply(NAME).force(), &Patch::Apply(set)))
        .await?;
    let pulled = wait::until(time_limit, async || check(cluster, &down).await).await;
    let deleted = cluster
        .call(sets.delete(NAME, &DeleteParams::background()))
        .await;
    pulled.context("the old driver was left as it was")?;
    Ok(deleted.map(drop)?)
}

async fn check(cluster: &Cluster, down: &DownNodes) -> Result<()> {
    let set = cluster
        .get(cluster.within::<DaemonSet>(&cluster.system), NAME)
        .await?;
    let status = set.and_then(|it| it.status).unwrap_or_default();
    let wanted = status.desired_number_scheduled;
    let events = format!("kubectl -n {} get events", cluster.system);
    ensure!(
        wanted > 0 && status.updated_number_scheduled >= Some(wanted),
        "csi-node could not start: see `{events}`"
    );
    let pods = cluster.pods_of(NAME, None).await?;
    for pod in down
        .leave_out(pods)
        .into_iter()
        .filter(|it| it.metadata.deletion_timestamp.is_none())
    {
        let (name, containers) = (
            pod.name_any(),
            pod.status
                .and_then(|it| it.container_statuses)
                .unwrap_or_default(),
        );
        ensure!(
            !containers.is_empty(),
            "Pod {name} has not started: see `{events}`"
        );
        for container in containers {
            let why = container
                .state
                .and_then(|it| it.waiting?.message)
                .unwrap_or_default();
            ensure!(
                !container.image_id.is_empty(),
                "Pod {name} has not pulled {}: {why}",
                container.image
            );
        }
    }
    Ok(())
}
