//! Whether Keyrail is healthy. Each check stands alone, so that what is down hides nothing else.

mod components;
mod gate;
mod install;
mod nodes;
mod policies;
mod trust;
mod volumes;

use anyhow::Result;
use serde::Serialize;

use crate::{
    cluster::Cluster,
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
    let has_driver = !install::is_signer_only(cluster).await;
    let (workloads, bus, leases, webhooks, gate, classes, policies, install, volumes, nodes) = tokio::join!(
        components::workloads(cluster, has_driver),
        components::bus(cluster),
        components::leases(cluster),
        trust::webhooks(cluster),
        gate::calls(cluster),
        trust::classes(cluster),
        policies::check(cluster),
        install::objects(cluster, has_driver),
        volumes::troubles(cluster),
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
