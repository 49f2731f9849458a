//! Which drivers, providers and taints each node has.

use std::collections::HashMap;

use k8s_openapi::api::{apps::v1::DaemonSet, storage::v1::CSINode};
use keyrail_api::{
    coverage::{NodeFacts, Supplier, is_startup_taint},
    node::NodeView,
};
use keyrail_kube::CallError;
use keyrail_volume::DRIVER;
use kube::{ResourceExt, api::ListParams};
use serde::Serialize;

use crate::{
    cluster::Cluster,
    drivers::{driver_on, providers},
    output::{Finding, State},
};

const MAX_EXPLAINED: usize = 10;

#[derive(Serialize)]
pub struct Row {
    pub name: String,
    pub drivers: Vec<String>,
    pub providers: Vec<String>,
    pub taints: Vec<String>,
}

pub async fn coverage(cluster: &Cluster) -> Result<(Vec<Row>, Vec<Finding>), CallError> {
    let drivers = |node: CSINode| {
        (
            node.name_any(),
            node.spec
                .drivers
                .into_iter()
                .map(|it| it.name)
                .filter(|it| it.starts_with("secrets"))
                .collect(),
        )
    };
    let mut drivers: HashMap<_, Vec<_>> = cluster
        .list(cluster.all(), ListParams::default())
        .await?
        .into_iter()
        .map(drivers)
        .collect();
    let providers = providers(cluster).await?;
    let row = |node: &NodeFacts| {
        let name = node.name.clone();
        let taints = node.taints.iter().cloned();
        Row {
            drivers: drivers.remove(&name).unwrap_or_default(),
            providers: providers
                .iter()
                .filter(|it| it.nodes.contains(&name))
                .map(|it| it.supplier.name.clone())
                .collect(),
            taints: taints
                .map(|it| {
                    format!(
                        "{}{}:{}",
                        it.key,
                        it.value
                            .map(|value| format!("={value}"))
                            .unwrap_or_default(),
                        it.effect
                    )
                })
                .collect(),
            name,
        }
    };
    let not_windows = ListParams::default().labels("kubernetes.io/os!=windows");
    let nodes = cluster.list(cluster.all::<NodeView>(), not_windows).await?;
    let nodes: Vec<_> = nodes.iter().map(NodeFacts::from).collect();
    let rows: Vec<_> = nodes.iter().map(row).collect();

    let csi_node = cluster.within::<DaemonSet>(&cluster.system);
    let csi_node = cluster.get(csi_node, "csi-node").await?;
    let csi_node = csi_node.as_ref().and_then(Supplier::of);
    let has_driver = |row: &Row| row.drivers.iter().any(|driver| driver == DRIVER);
    // Fargate and virtual nodes are among those that csi-node leaves out on purpose.
    let (served, left_out): (Vec<_>, Vec<_>) = nodes
        .iter()
        .zip(&rows)
        .partition(|(node, _)| csi_node.as_ref().is_none_or(|it| it.selects(node)));

    let mut findings = Vec::new();
    let bare = served.iter().filter(|(_, row)| !has_driver(row));
    for (node, _) in bare.take(MAX_EXPLAINED) {
        findings.push(Finding {
            subject: format!("node/{}", node.name),
            ..driver_on(cluster, &node.name, DRIVER).await?
        });
    }
    if findings.is_empty() {
        let mut detail = format!("all {} have the driver", served.len());
        if !left_out.is_empty() {
            let count = left_out.len();
            detail += &format!(". csi-node's node selector or affinity leaves out {count} more");
        }
        findings.push(Finding::new("nodes", State::Ok, detail));
    }
    let waiting = served.iter().filter(|(_, row)| has_driver(row));
    let waiting =
        waiting.map(|(node, _)| (node, "the provisioner lifts it once every driver is there"));
    let stranded = left_out
        .iter()
        .map(|(node, _)| (node, "csi-node leaves it out, so that is never lifted"));
    let tainted = waiting
        .chain(stranded)
        .filter(|(node, _)| node.taints.iter().any(is_startup_taint));
    findings.extend(tainted.take(MAX_EXPLAINED).map(|(node, outlook)| {
        Finding::new(
            format_args!("taint/{}", node.name),
            State::Warning,
            format_args!("it has a start-up taint: {outlook}"),
        )
    }));
    for provider in &providers {
        let runs_on = served
            .iter()
            .filter(|(node, _)| provider.nodes.contains(&node.name));
        let (count, all) = (runs_on.count(), served.len());
        if count < all {
            findings.push(Finding::new(
                format_args!("provider/{}", provider.supplier.name),
                State::Warning,
                format_args!("it runs on {count} of {all} nodes"),
            ));
        }
    }
    Ok((rows, findings))
}
