//! Lifts the start-up taints from a node once it can mount. A node may not do that itself: it could
//! then lift any taint of any node.

use std::fmt;

use k8s_openapi::api::storage::v1::CSINode;
use keyrail_api::{coverage::is_startup_taint, node::NodeView, secrets_store};
use keyrail_kube::{CallError, Key, Mirror, call, run_work_queue};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher::Config,
};
use serde_json::{Value, json};

#[derive(Clone, PartialEq, Eq, Hash)]
struct Lift(Key);

impl fmt::Display for Lift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "lift the start-up taints from node {}", self.0)
    }
}

/// Runs for ever. Its watches are its own, so neither readiness nor any claim waits for them.
pub async fn lift(client: &Client, with_secrets_store: bool) {
    let nodes = Api::<NodeView>::all(client.clone());
    let tainted = Mirror::start("Nodes", nodes.clone(), Config::default(), |node| {
        node.taints().iter().any(is_startup_taint).then_some(())
    });
    let registered = Mirror::start(
        "CSINodes",
        Api::all(client.clone()),
        Config::default(),
        move |node| can_mount(&node, with_secrets_store).then_some(()),
    );
    let due = || {
        let names = tainted.entries().into_iter().map(|(key, _)| key);
        let ready = names.filter(|key| registered.get(key).is_some());
        ready.map(Lift).collect()
    };
    let perform = async |Lift(key): &Lift| {
        if let Some(patch) = patch(&call(nodes.get(&key.name)).await?) {
            call(nodes.patch_metadata(&key.name, &PatchParams::default(), &Patch::Merge(patch)))
                .await?;
            tracing::info!(node = key.name, "lifted the start-up taints");
        }
        Ok::<_, CallError>(())
    };
    let (mut taints, mut drivers) = (tainted.changes(), registered.changes());
    let changed = async || {
        tokio::select! {
            () = taints.any() => {}
            () = drivers.any() => {}
        }
    };
    run_work_queue(due, changed, perform).await;
}

fn can_mount(node: &CSINode, with_secrets_store: bool) -> bool {
    let lists = |driver| node.spec.drivers.iter().any(|it| it.name == driver);
    lists(keyrail_volume::DRIVER) && (!with_secrets_store || lists(secrets_store::DRIVER))
}

/// The patch replaces the whole list. The resourceVersion keeps it from dropping a taint that was
/// added meanwhile.
fn patch(node: &NodeView) -> Option<Value> {
    let taints = node.taints().iter();
    let (ours, others): (Vec<_>, Vec<_>) = taints.partition(|it| is_startup_taint(it));
    let metadata = json!({"resourceVersion": node.resource_version()});
    (!ours.is_empty()).then(|| json!({"metadata": metadata, "spec": {"taints": others}}))
}

#[cfg(test)]
mod tests {
    use keyrail_api::coverage::{AUTOSCALER_STARTUP_TAINT, STARTUP_TAINT};

    use super::*;

    #[test]
    fn a_node_needs_the_second_driver_only_with_secrets_store() {
        let (own, store) = (keyrail_volume::DRIVER, secrets_store::DRIVER);
        for (names, without, with) in [
            (vec![], false, false),
            (vec![store, "other"], false, false),
            (vec![own], true, false),
            (vec![store, own], true, true),
        ] {
            let drivers = names.iter().map(|it| json!({"name": it, "nodeID": "a"}));
            let node = json!({"spec": {"drivers": Vec::from_iter(drivers)}});
            let node = serde_json::from_value(node).unwrap();
            let found = (can_mount(&node, false), can_mount(&node, true));
            assert_eq!(found, (without, with), "{names:?}");
        }
    }

    #[test]
    fn only_our_taints_are_removed() {
        let taints = |keys: &[&str]| -> Value {
            let taint = |key| json!({"key": key, "effect": "NoSchedule"});
            keys.iter().map(taint).collect()
        };
        let theirs = "startup-taint.cluster-autoscaler.kubernetes.io/cni";
        for (before, after) in [
            (vec![STARTUP_TAINT], Some(vec![])),
            (vec![AUTOSCALER_STARTUP_TAINT, theirs], Some(vec![theirs])),
            (vec![STARTUP_TAINT, AUTOSCALER_STARTUP_TAINT], Some(vec![])),
            (vec![theirs], None),
        ] {
            let node = json!({"metadata": {}, "spec": {"taints": taints(&before)}});
            let left = patch(&serde_json::from_value(node).unwrap());
            assert_eq!(
                left.map(|mut it| it["spec"]["taints"].take()),
                after.as_deref().map(taints)
            );
        }
    }
}
