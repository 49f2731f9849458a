//! Whether a Pod has a node, and that node a working driver and provider.

use k8s_openapi::api::{
    core::v1::{CSIVolumeSource, Node, Pod},
    storage::v1::CSINode,
};
use keyrail_api::{
    coverage::{self, Need, NodeFacts},
    node::NodeView,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};

use super::steps::Checked;
use crate::{
    cluster::{Cluster, condition, is_ready, node_of},
    output::{Finding, State},
};

pub async fn step(cluster: &Cluster, pod: &Pod, driver: &str) -> Finding {
    match node_of(pod) {
        Some(node) => Finding::or_unknown("node", driver_on(cluster, node, driver).await),
        None => unscheduled(pod),
    }
}

fn unscheduled(pod: &Pod) -> Finding {
    let cause = condition(pod, "PodScheduled").map_or("", |(_, message)| message);
    let is_held = pod
        .spec
        .as_ref()
        .is_some_and(|spec| spec.scheduling_gates.iter().flatten().next().is_some());
    // The scheduler waits for claims, whose own steps say why.
    if is_held || cause.is_empty() || cause.to_lowercase().contains("persistentvolumeclaim") {
        return Finding::new("node", State::Waiting, "not scheduled yet");
    }
    Finding::stuck(
        "node",
        format_args!("no node fits: {cause}"),
        "kubectl describe nodes",
    )
}

pub async fn driver_on(cluster: &Cluster, name: &str, driver: &str) -> Checked {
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
    let drivers = cluster
        .get(cluster.all::<CSINode>(), name)
        .await?
        .map(|node| node.spec.drivers)
        .unwrap_or_default();
    let is_registered = drivers.iter().any(|registered| registered.name == driver);
    let pods = cluster.pods_of("csi-node", Some(name)).await?;
    let Some(pod) = pods.iter().find(|pod| is_ready(pod)).or(pods.first()) else {
        let cause = format!(
            "no csi-node runs on {name}: the DaemonSet's node selector or tolerations leave it out"
        );
        return stuck(
            cause,
            format!("kubectl -n {system} edit daemonset csi-node"),
        );
    };
    match (is_ready(pod), is_registered) {
        (true, true) => Ok(Finding::new(
            "node",
            State::Ok,
            format_args!("{name} has the driver"),
        )),
        (true, false) => stuck(
            format!("csi-node on {name} does not serve {driver}: add its component"),
            "kubectl apply -k OVERLAY".to_owned(),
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
                format!("csi-node on {name} is not ready: {}{hint}", said.trim()),
                format!("kubectl -n {system} describe pod {}", pod.name_any()),
            )
        }
    }
}

pub async fn provider(cluster: &Cluster, pod: &Pod, volume: &CSIVolumeSource) -> Finding {
    let look = async {
        let namespace = pod.namespace().unwrap_or_default();
        let Some(name) = volume
            .volume_attributes
            .as_ref()
            .and_then(|attributes| attributes.get("secretProviderClass"))
        else {
            return Ok(Finding::stuck(
                "class",
                "the volume names no secretProviderClass",
                super::steps::edit(pod),
            ));
        };
        let kind = GroupVersionKind::gvk("secrets-store.csi.x-k8s.io", "v1", "SecretProviderClass");
        let kind = ApiResource::from_gvk_with_plural(&kind, "secretproviderclasses");
        let classes =
            Api::<DynamicObject>::namespaced_with(cluster.client.clone(), &namespace, &kind);
        let Some(class) = cluster.call(classes.get_opt(name)).await? else {
            let fix = format!("kubectl -n {namespace} get secretproviderclasses");
            return Ok(Finding::stuck(
                "class",
                format_args!("SecretProviderClass {name} does not exist"),
                fix,
            ));
        };
        let provider = class.data["spec"]["provider"].as_str().unwrap_or_default();
        let Some(node) = node_of(pod) else {
            return Ok(Finding::new(
                "class",
                State::Ok,
                format_args!("{name} uses provider {provider}"),
            ));
        };
        let (mut providers, need) = (
            crate::doctor::providers(cluster).await?,
            Need::Provider(provider),
        );
        providers.retain(|it| it.supplier.supplies(need));
        let facts = cluster
            .get(cluster.all::<NodeView>(), node)
            .await?
            .as_ref()
            .map(NodeFacts::from);
        let Some(facts) = facts.filter(|_| {
            providers
                .iter()
                .all(|it| !it.nodes.iter().any(|served| served == node))
        }) else {
            return Ok(Finding::new(
                "provider",
                State::Ok,
                format_args!("{provider} runs on {node}"),
            ));
        };
        let gap = coverage::explain(need, &facts, providers.iter().map(|it| &it.supplier));
        let set = providers
            .first()
            .and_then(|it| it.supplier.name.split_once('/'));
        let fix = set.map_or(
            "kubectl get daemonsets -A".to_owned(),
            |(namespace, name)| format!("kubectl -n {namespace} edit daemonset {name}"),
        );
        Ok::<_, keyrail_kube::CallError>(Finding::stuck(
            "provider",
            format_args!("{need} does not run on {node}: {gap}"),
            fix,
        ))
    };
    Finding::or_unknown("class", look.await)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::object;

    #[test]
    fn the_scheduler_is_blamed_only_for_what_no_other_step_explains() {
        for (gates, message, state) in [
            (json!([]), "", State::Waiting),
            (
                json!([{"name": "any"}]),
                "blocked by scheduling gates",
                State::Waiting,
            ),
            (
                json!([]),
                "pod has unbound immediate PersistentVolumeClaims",
                State::Waiting,
            ),
            (
                json!([]),
                "0/3 nodes are available: 3 Insufficient cpu",
                State::Stuck,
            ),
        ] {
            let pod = object(json!({
                "spec": {"containers": [], "schedulingGates": gates},
                "status": {"conditions": [{"type": "PodScheduled", "status": "False", "message": message}]},
            }));
            assert_eq!(unscheduled(&pod).state, state, "{message}");
        }
    }
}
