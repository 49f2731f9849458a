//! Whether Keyrail is well. Each check stands alone, so that what is down hides nothing else.

mod components;
mod nodes;
mod trust;

use anyhow::Result;
pub use nodes::providers;
use serde::Serialize;

use crate::{
    cluster::Cluster,
    output::{self, Finding, Report, State},
};

#[derive(Serialize)]
pub struct Diagnosis {
    checks: Vec<Finding>,
    nodes: Vec<nodes::Row>,
}

impl Report for Diagnosis {
    fn text(&self) -> String {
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
        self.checks
            .iter()
            .all(|check| matches!(check.state, State::Ok | State::Waiting | State::Warning))
    }
}

pub async fn examine(cluster: &Cluster) -> Result<Diagnosis> {
    // Without the API server, every check would say the same.
    cluster.call(cluster.client.apiserver_version()).await?;
    let (workloads, bus, leases, webhooks, classes, nodes) = tokio::join!(
        components::workloads(cluster),
        components::bus(cluster),
        components::leases(cluster),
        trust::webhooks(cluster),
        trust::classes(cluster),
        nodes::survey(cluster),
    );
    let (rows, drivers) = nodes.map_or_else(
        |error| (Vec::new(), Err(error)),
        |(rows, faults)| (rows, Ok(faults)),
    );
    let looked = [
        ("components", workloads),
        ("bus", bus),
        ("leases", leases),
        ("webhooks", webhooks),
        ("classes", classes),
        ("nodes", drivers),
    ];
    let checks = looked.into_iter().flat_map(|(name, found)| {
        found.unwrap_or_else(|error| vec![Finding::or_unknown(name, Err(error))])
    });
    Ok(Diagnosis {
        checks: checks.collect(),
        nodes: rows,
    })
}
