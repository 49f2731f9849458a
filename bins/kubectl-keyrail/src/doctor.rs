//! Whether Keyrail is healthy. Each check stands alone, so that what is down hides nothing else.

mod components;
mod copies;
mod gate;
mod install;
mod nodes;
mod pod_certificates;
mod policies;
mod syncs;
mod trust;
mod volumes;

use std::cmp::Reverse;

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Event;
use keyrail_kube::CallError;
use kube::api::ListParams;
use serde::Serialize;

use crate::{
    cluster::{Cluster, is_forbidden},
    output::{self, Finding, Report},
};

#[derive(Serialize)]
pub struct Diagnosis {
    checks: Vec<Finding>,
    nodes: Vec<nodes::Row>,
}

impl Diagnosis {
    pub fn faults(self) -> impl Iterator<Item = Finding> {
        self.checks.into_iter().filter(Finding::is_fault)
    }
}

impl Report for Diagnosis {
    fn text(&self) -> String {
        if self.nodes.is_empty() {
            return output::findings("CHECK", &self.checks);
        }
        let list = |items: &[String]| {
            if items.is_empty() {
                "-".to_owned()
            } else {
                items.join(",")
            }
        };
        let row = |node: &nodes::Row| {
            vec![
                node.name.clone(),
                list(&node.drivers),
                list(&node.providers),
                list(&node.taints),
            ]
        };
        let nodes = output::table(
            &["NODE", "DRIVERS", "PROVIDERS", "TAINTS"],
            self.nodes.iter().map(row).collect(),
        );
        format!("{}\n{nodes}", output::findings("CHECK", &self.checks))
    }

    fn is_well(&self) -> bool {
        !self.checks.iter().any(Finding::is_fault)
    }
}

pub async fn examine(cluster: &Cluster) -> Result<Diagnosis> {
    // Without the API server, every check would say the same.
    cluster.call(cluster.client.apiserver_version()).await?;
    if cluster
        .pods_of("issuer", None)
        .await
        .is_err_and(|it| is_forbidden(&it))
    {
        bail!(
            "doctor is for those who may read namespace {}. For your own Pods, run: kubectl keyrail explain -n {}",
            cluster.system,
            cluster.namespace
        );
    }
    let has_driver = !install::is_signer_only(cluster).await;
    let (
        workloads,
        bus,
        leases,
        webhooks,
        gate,
        classes,
        policies,
        install,
        volumes,
        signed,
        copies,
        syncs,
        nodes,
    ) = tokio::join!(
        components::workloads(cluster, has_driver),
        components::bus(cluster),
        components::leases(cluster),
        trust::webhooks(cluster),
        gate::calls(cluster),
        trust::classes(cluster),
        policies::check(cluster),
        install::objects(cluster, has_driver),
        volumes::troubles(cluster),
        pod_certificates::troubles(cluster),
        copies::check(cluster),
        syncs::troubles(cluster),
        async {
            match has_driver {
                true => nodes::coverage(cluster).await,
                false => Ok(Default::default()),
            }
        },
    );
    let (rows, drivers) = nodes.map_or_else(
        |error| (Vec::new(), Err(error)),
        |(rows, faults)| (rows, Ok(faults)),
    );
    let checked = [
        ("components", workloads),
        ("bus", bus),
        ("leases", leases),
        ("webhooks", webhooks),
        ("gate", gate),
        ("classes", classes),
        ("policies", policies),
        ("install", install),
        ("volumes", volumes),
        ("pod certificates", signed),
        ("trust copies", copies),
        ("secret syncs", syncs),
        ("nodes", drivers),
    ];
    let checks = checked.into_iter().flat_map(|(name, found)| {
        found.unwrap_or_else(|error| vec![Finding::or_unknown(name, Err(error))])
    });
    Ok(Diagnosis {
        checks: checks.collect(),
        nodes: rows,
    })
}

/// The sum of the series whose name and labels begin with `keyrail_` and `start`.
fn sum_of(metrics: &str, start: &str) -> usize {
    let series = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("keyrail_")?.strip_prefix(start));
    series
        .filter_map(|it| it.rsplit(' ').next()?.parse::<usize>().ok())
        .sum()
}

/// Of all namespaces, by a field selector.
async fn newest_events(cluster: &Cluster, fields: &str) -> Result<Vec<Event>, CallError> {
    let params = ListParams::default().fields(fields);
    let mut events = cluster.list(cluster.all::<Event>(), params).await?;
    events.sort_by_key(|it| Reverse(it.metadata.creation_timestamp.clone()));
    Ok(events)
}
