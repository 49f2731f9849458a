//! Whether a Pod has a node, and that node a working driver and provider.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{CSIVolumeSource, Pod};
use keyrail_api::{
    coverage::{self, Need, NodeFacts},
    node::NodeView,
    secrets_store::SecretProviderClass,
};
use keyrail_kube::CallError;
use kube::ResourceExt;

use crate::{
    cluster::{Cluster, condition, is_forbidden, node_of},
    drivers::{driver_on, is_registered, providers},
    output::{Finding, State},
    volumes::{self, Daemon},
};

/// Far longer than a working kubelet takes to report on a new Pod.
const TIME_TO_START: SignedDuration = SignedDuration::from_secs(60);

pub async fn step(cluster: &Cluster, pod: &Pod, driver: &str) -> Finding {
    let Some(node) = node_of(pod) else {
        return unscheduled(pod);
    };
    let checked = match driver_on(cluster, node, driver).await {
        Err(error) if is_forbidden(&error) => is_registered(cluster, node, driver)
            .await
            .map(|is_registered| judge_from_outside(pod, driver, is_registered, Timestamp::now())),
        checked => checked,
    };
    Finding::or_unknown("node", checked)
}

/// For a user who may read neither the Node nor Keyrail's Pods.
fn judge_from_outside(pod: &Pod, driver: &str, is_registered: bool, now: Timestamp) -> Finding {
    let (node, doctor) = (node_of(pod).unwrap_or_default(), "kubectl keyrail doctor");
    if !is_registered {
        let daemon = Daemon::of(driver).name;
        let cause = format!("no {daemon} runs on {node}, or it does not serve {driver} yet");
        return Finding::stuck("node", cause, doctor);
    }
    let status = pod.status.clone().unwrap_or_default();
    let conditions = status.conditions.into_iter().flatten();
    let scheduled = conditions.filter_map(|it| it.last_transition_time).max();
    let since = scheduled.or(pod.creation_timestamp());
    if status.start_time.is_none()
        && since.is_some_and(|it| now.duration_since(it.0) > TIME_TO_START)
    {
        let cause = format!("Node {node} is not ready: its kubelet has not taken up the Pod");
        return Finding::stuck("node", cause, format_args!("kubectl describe node {node}"));
    }
    Finding::new("node", State::Ok, format_args!("{node} has the driver"))
}

fn unscheduled(pod: &Pod) -> Finding {
    let cause = condition(pod, "PodScheduled").map_or("", |(_, message)| message);
    let is_held = pod
        .spec
        .as_ref()
        .is_some_and(|spec| spec.scheduling_gates.iter().flatten().next().is_some());
    // The scheduler waits for claims, whose own steps say why.
    if is_held || cause.is_empty() || cause.to_lowercase().contains("persistentvolumeclaim") {
        return Finding::new("node", State::Waiting, "the Pod is not scheduled yet");
    }
    Finding::stuck(
        "node",
        format_args!("no node fits: {cause}"),
        "kubectl describe nodes",
    )
}

/// The class's provider and the step that says so, or the fault.
pub async fn provider_class(
    cluster: &Cluster,
    namespace: &str,
    name: &str,
) -> Result<Result<(String, Finding), Finding>, CallError> {
    let class = cluster
        .get(cluster.within::<SecretProviderClass>(namespace), name)
        .await?;
    let fix = format!("kubectl -n {namespace} get secretproviderclasses");
    let fault = |fault| {
        Finding::stuck(
            "class",
            format_args!("SecretProviderClass {name} {fault}"),
            &fix,
        )
    };
    Ok(match class.map(|class| class.spec.provider) {
        None => Err(fault("does not exist")),
        Some(None) => Err(fault("names no provider")),
        Some(Some(provider)) => {
            let step = Finding::new(
                "class",
                State::Ok,
                format_args!("{name} uses provider {provider}"),
            );
            Ok((provider, step))
        }
    })
}

/// The fault, if the provider runs on no node. `None` also for a user who may not look.
pub async fn absent_provider(cluster: &Cluster, provider: &str) -> Option<Finding> {
    let (all, need) = (providers(cluster).await.ok()?, Need::Provider(provider));
    let runs = all
        .iter()
        .any(|it| it.supplier.supplies(need) && !it.nodes.is_empty());
    let cause = format_args!("{need} runs on no node, so no Pod of this class can start");
    (!runs).then(|| Finding::stuck("provider", cause, "kubectl get daemonsets -A"))
}

pub async fn provider(cluster: &Cluster, pod: &Pod, volume: &CSIVolumeSource) -> Finding {
    let Some(name) = volumes::provider_class(volume) else {
        return Finding::stuck(
            "class",
            "the volume names no secretProviderClass",
            super::steps::edit(pod),
        );
    };
    let namespace = pod.namespace().unwrap_or_default();
    let (provider, step) = match provider_class(cluster, &namespace, name).await {
        Ok(Ok(found)) => found,
        Ok(Err(fault)) => return fault,
        Err(error) => return Finding::or_unknown("class", Err(error)),
    };
    let (provider, Some(node)) = (provider.as_str(), node_of(pod)) else {
        return step;
    };
    let look = async {
        let (mut providers, need) = (providers(cluster).await?, Need::Provider(provider));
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
        Ok::<_, CallError>(Finding::stuck(
            "provider",
            format_args!("{need} does not run on {node}: {gap}"),
            fix,
        ))
    };
    Finding::or_unknown("provider", look.await)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{NOW, at, object};

    #[test]
    fn without_the_node_its_driver_and_its_kubelets_silence_tell() {
        for (is_registered, age, has_started, words) in [
            (false, 1, true, "no csi-node runs on n"),
            (true, 1, false, "has the driver"),
            (true, 100, false, "Node n is not ready"),
            (true, 100, true, "has the driver"),
        ] {
            let pod = object(json!({
                "metadata": {"creationTimestamp": at(-age)},
                "spec": {"containers": [], "nodeName": "n"},
                "status": {"startTime": has_started.then_some(NOW)},
            }));
            let finding = judge_from_outside(&pod, "driver", is_registered, NOW);
            assert!(finding.detail.contains(words), "{finding:?}");
        }
    }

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
