//! Whether a node has a working driver, and where the providers of outside stores run.

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, Pod},
    storage::v1::CSINode,
};
use keyrail_api::coverage::Supplier;
use keyrail_kube::CallError;
use kube::{ResourceExt, api::ListParams, core::Selector};

use crate::{
    cluster::{Cluster, REINSTALL, is_ready, node_of},
    output::{Finding, State},
    volumes::Daemon,
};

/// Every user may read this.
pub async fn is_registered(cluster: &Cluster, node: &str, driver: &str) -> Result<bool, CallError> {
    let node = cluster.get(cluster.all::<CSINode>(), node).await?;
    Ok(node.is_some_and(|node| node.spec.drivers.iter().any(|it| it.name == driver)))
}

pub async fn driver_on(cluster: &Cluster, name: &str, driver: &str) -> Result<Finding, CallError> {
    let (system, stuck) = (&cluster.system, |cause: String, fix: String| {
        Ok(Finding::stuck("node", cause, fix))
    });
    let Some(node) = cluster.get(cluster.all::<Node>(), name).await? else {
        return stuck(
            format!("Node {name} does not exist"),
            "kubectl get nodes".to_owned(),
        );
    };
    let conditions = node
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    if !conditions
        .into_iter()
        .any(|condition| condition.type_ == "Ready" && condition.status == "True")
    {
        return stuck(
            format!("Node {name} is not ready"),
            format!("kubectl describe node {name}"),
        );
    }
    let is_registered = is_registered(cluster, name, driver).await?;
    let daemon = Daemon::of(driver).name;
    let pods = cluster.pods_of(daemon, Some(name)).await?;
    let Some(pod) = pods.iter().find(|pod| is_ready(pod)).or(pods.first()) else {
        let cause = format!(
            "no {daemon} runs on {name}: the DaemonSet's node selector or tolerations leave it out"
        );
        return stuck(
            cause,
            format!("kubectl -n {system} edit daemonset {daemon}"),
        );
    };
    match (is_ready(pod), is_registered) {
        (true, true) => Ok(Finding::new(
            "node",
            State::Ok,
            format_args!("{name} has the driver"),
        )),
        (true, false) => stuck(
            format!("{daemon} on {name} does not serve {driver}: add its component"),
            REINSTALL.to_owned(),
        ),
        (false, _) => {
            let said = if pod
                .status
                .as_ref()
                .and_then(|status| status.phase.as_deref())
                == Some("Pending")
            {
                "it does not run, perhaps for want of a host path".to_owned()
            } else {
                cluster
                    .page(pod, "readyz")
                    .await
                    .unwrap_or_else(|error| format!("it cannot be asked why: {error}"))
            };
            let hint = if is_registered {
                ""
            } else {
                ". If the kubelet's directory is not /var/lib/kubelet, see the component kubelet-dir"
            };
            stuck(
                format!("{daemon} on {name} is not ready: {}{hint}", said.trim()),
                format!("kubectl -n {system} describe pod {}", pod.name_any()),
            )
        }
    }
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
