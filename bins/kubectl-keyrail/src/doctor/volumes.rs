//! The running Pods whose certificates have expired, are overdue or are no longer being renewed.

use std::collections::HashSet;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use keyrail_api::{pod::PodView, summary::TROUBLE_METRIC};
use keyrail_kube::CallError;
use kube::{ResourceExt, api::ListParams};

use crate::{
    cluster::{Cluster, PAGE_NEEDS, is_running, node_of},
    inspect,
    output::{Finding, State},
    volumes::Daemon,
};

const AT_ONCE: usize = 16;
/// For any further node, only the count is given.
const NODES_EXPLAINED: usize = 10;
const VOLUMES_NAMED: usize = 10;

pub async fn troubles(cluster: &Cluster) -> Result<Vec<Finding>, CallError> {
    let drivers = Daemon::all_pods(cluster).await?;
    let count = async |driver| {
        cluster
            .page(driver, "metrics")
            .await
            .map(|page| (driver, in_trouble(&page)))
    };
    let running = drivers.iter().filter(|it| is_running(it));
    let nodes = HashSet::<_>::from_iter(running.clone().map(node_of));
    let counts: Vec<_> = stream::iter(running)
        .map(count)
        .buffered(AT_ONCE)
        .collect()
        .await;
    let mut findings = Vec::new();
    for (rank, (driver, count)) in counts
        .iter()
        .flatten()
        .filter(|(_, count)| *count > 0)
        .enumerate()
    {
        let named = if rank < NODES_EXPLAINED {
            troubled_volumes(cluster, driver).await.unwrap_or_default()
        } else {
            Vec::new()
        };
        let (node, others) = (
            node_of(driver).unwrap_or_default(),
            count.saturating_sub(named.len()),
        );
        findings.extend(named);
        if others > 0 {
            let detail = format!(
                "{others} further volumes have a certificate that has expired or is not being renewed"
            );
            let name = driver
                .labels()
                .get("app.kubernetes.io/name")
                .cloned()
                .unwrap_or_default();
            let fix = format!("kubectl get events -A --field-selector source=keyrail-{name}");
            findings.push(Finding::stuck(format_args!("volumes/{node}"), detail, fix));
        }
    }
    match (
        counts.iter().filter(|count| count.is_err()).count(),
        nodes.len(),
    ) {
        (0, asked) if findings.is_empty() => {
            findings.push(Finding::new(
                "volumes",
                State::Ok,
                format_args!("none is in trouble on {asked} nodes"),
            ));
        }
        (0, _) => {}
        (silent, _) => {
            let detail = format!("{silent} drivers could not be asked: {PAGE_NEEDS}");
            findings.push(Finding::new("volumes", State::Warning, detail));
        }
    }
    Ok(findings)
}

fn in_trouble(metrics: &str) -> usize {
    super::sum_of(metrics, TROUBLE_METRIC)
}

/// Finds a node's volumes that are in trouble. The metric names no Pod, since any Pod can read it.
async fn troubled_volumes(cluster: &Cluster, driver: &Pod) -> Result<Vec<Finding>, CallError> {
    let here = ListParams::default().fields(&format!(
        "spec.nodeName={}",
        node_of(driver).unwrap_or_default()
    ));
    let pods = cluster.list(cluster.all::<PodView>(), here).await?;
    let of_pod = async |pod: &PodView| {
        let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
        let reports = inspect::ask(cluster, driver, &pod.uid().unwrap_or_default())
            .await
            .unwrap_or_default();
        let findings = reports.into_iter().filter_map(move |report| {
            let detail = format!("volume {}: {}", report.summary.volume, report.trouble?);
            let fix = format!("kubectl keyrail explain -n {namespace} {name}");
            Some(Finding::stuck(
                format_args!("pod/{namespace}/{name}"),
                detail,
                fix,
            ))
        });
        stream::iter(findings)
    };
    let ours = pods.iter().filter(|pod| {
        pod.facts_with_sockets()
            .is_some_and(|facts| !facts.is_finished)
    });
    Ok(stream::iter(ours)
        .map(of_pod)
        .buffered(AT_ONCE)
        .flatten()
        .take(VOLUMES_NAMED)
        .collect()
        .await)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_trouble_is_counted_and_nothing_else() {
        let page = "# HELP keyrail_volumes_in_trouble 7\n\
                    keyrail_volumes_in_trouble{state=\"expired\"} 2\n\
                    keyrail_volumes_in_trouble{state=\"overdue\"} 1\n\
                    keyrail_volumes 40\n";
        assert_eq!(in_trouble(page), 3);
    }
}
