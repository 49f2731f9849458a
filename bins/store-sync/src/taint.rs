//! Lifts the start-up taint. A node may not do that itself: it could then lift any taint of any
//! node.

use std::fmt;

use keyrail_api::{
    coverage::{NodeFacts, STARTUP_TAINT},
    node::NodeView,
};
use keyrail_kube::{CallError, Key, Mirror, call, run_work_queue};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Lift(Key);

impl fmt::Display for Lift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "lift the taint {STARTUP_TAINT} from node {}", self.0)
    }
}

pub async fn lift(client: &Client, nodes: &Mirror<NodeFacts>, drivers: &Mirror<Vec<String>>) {
    let has_both = |registered: &[String]| {
        [keyrail_volume::DRIVER, keyrail_api::secrets_store::DRIVER]
            .iter()
            .all(|ours| registered.iter().any(|it| it == ours))
    };
    let due = || {
        let tainted =
            nodes.select(|_, node| node.taints.iter().any(|taint| taint.key == STARTUP_TAINT));
        let ready = tainted
            .into_iter()
            .filter(|(key, _)| drivers.get(key).is_some_and(|it| has_both(&it)));
        ready.map(|(key, _)| Lift(key)).collect()
    };
    let api = Api::<NodeView>::all(client.clone());
    let perform = async |Lift(key): &Lift| {
        let node = call(api.get(&key.name)).await?;
        let others: Vec<_> = node
            .taints()
            .iter()
            .filter(|taint| taint.key != STARTUP_TAINT)
            .collect();
        // The patch replaces the whole list. The resourceVersion keeps it from dropping a taint
        // that was added meanwhile.
        let patch = json!({"metadata": {"resourceVersion": node.resource_version()}, "spec": {"taints": others}});
        call(api.patch(&key.name, &PatchParams::default(), &Patch::Merge(patch))).await?;
        tracing::info!(node = key.name, "lifted the start-up taint");
        Ok::<_, CallError>(())
    };
    let mut changes = drivers.changes();
    run_work_queue(due, async || changes.any().await, perform).await;
}
