//! Which drivers, providers and taints each node has.

use std::collections::HashMap;

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, Pod},
    storage::v1::CSINode,
};
use keyrail_api::coverage::Supplier;
use keyrail_kube::CallError;
use keyrail_volume::DRIVER;
use kube::{ResourceExt, api::ListParams, core::Selector};
use serde::Serialize;

use crate::{
    cluster::{Cluster, is_ready, node_of},
    explain::driver_on,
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

/// A DaemonSet that puts a socket where Secrets Store providers do.
pub struct Provider {
    pub supplier: Supplier,
    /// Where it has a ready Pod.
    pub nodes: Vec<String>,
}

pub async fn providers(cluster: &Cluster) -> Result<Vec<Provider>, CallError> {
    let mut providers = Vec::new();
    for set in cluster
        .list(cluster.all::<DaemonSet>(), ListParams::default())
        .await?
    {
        let (namespace, supplier) = (
            set.namespace().unwrap_or_default(),
            Supplier::of(&set).filter(Supplier::is_provider),
        );
        if let Some((supplier, selector)) = supplier.zip(
            set.spec
                .and_then(|spec| Selector::try_from(spec.selector).ok()),
        ) {
            let pods = cluster
                .list(
                    cluster.within::<Pod>(&namespace),
                    ListParams::default().labels_from(&selector),
                )
                .await?;
            let nodes = pods
                .iter()
                .filter(|pod| is_ready(pod))
                .filter_map(|pod| node_of(pod).map(str::to_owned))
                .collect();
            providers.push(Provider { supplier, nodes });
        }
    }
    Ok(providers)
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
    let row = |node: Node| {
        let name = node.name_any();
        let taints = node
            .spec
            .and_then(|spec| spec.taints)
            .unwrap_or_default()
            .into_iter();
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
    let rows: Vec<_> = cluster
        .list(
            cluster.all(),
            ListParams::default().labels("kubernetes.io/os!=windows"),
        )
        .await?
        .into_iter()
        .map(row)
        .collect();
    let mut findings = Vec::new();
    for bare in rows
        .iter()
        .filter(|row| !row.drivers.iter().any(|driver| driver == DRIVER))
        .take(MAX_EXPLAINED)
    {
        findings.push(Finding {
            subject: format!("node/{}", bare.name),
            ..driver_on(cluster, &bare.name, DRIVER).await?
        });
    }
    findings.extend(findings.is_empty().then(|| {
        Finding::new(
            "nodes",
            State::Ok,
            format_args!("all {} have the driver", rows.len()),
        )
    }));
    for provider in providers
        .iter()
        .filter(|provider| provider.nodes.len() < rows.len())
    {
        let detail = format!(
            "it runs on {} of {} nodes",
            provider.nodes.len(),
            rows.len()
        );
        findings.push(Finding::new(
            format_args!("provider/{}", provider.supplier.name),
            State::Warning,
            detail,
        ));
    }
    Ok((rows, findings))
}
