//! This node's Pods. No other node's are ever listed.

use std::sync::Arc;

use keyrail_api::pod::{PodFacts, PodView};
use keyrail_kube::{CallError, Changes, Key, Mirror, call};
use keyrail_runtime::Server;
use keyrail_volume::{ObjectName, PodId};
use kube::{Api, Client, ResourceExt, api::ListParams, runtime::watcher};

pub struct Pods {
    client: Client,
    node: ObjectName,
    mirror: Mirror<PodFacts>,
}

pub enum Found {
    Pod(Arc<PodFacts>),
    /// It exists, but its spec has no Keyrail volume.
    NotOurs,
    Gone,
}

impl Pods {
    pub fn start(server: &Server, client: Client, node: &ObjectName) -> Self {
        let on_this_node = watcher::Config::default().fields(&format!("spec.nodeName={node}"));
        let mirror = Mirror::start(
            "Pods",
            Api::<PodView>::all(client.clone()),
            on_this_node,
            |pod| pod.facts_with_outside(),
        );
        server.readiness.require(mirror.loaded());
        Self {
            client,
            node: node.clone(),
            mirror,
        }
    }

    pub fn cached(&self, id: &PodId) -> Option<Arc<PodFacts>> {
        self.named(&key(id)).filter(|pod| pod.id == *id)
    }

    pub fn named(&self, key: &Key) -> Option<Arc<PodFacts>> {
        self.mirror.get(key)
    }

    /// The kubelet may be ahead of our watch, so a Pod that it has not shown is fetched.
    pub async fn find(&self, id: &PodId) -> Result<Found, CallError> {
        if let Some(pod) = self.cached(id) {
            return Ok(Found::Pod(pod));
        }
        let pods = Api::<PodView>::namespaced(self.client.clone(), id.namespace.as_str());
        // With our node in the selector, node-authorizer can let even a question about a Pod that has gone through.
        let here = ListParams::default().fields(&format!(
            "spec.nodeName={},metadata.name={}",
            self.node, id.name
        ));
        let pod = call(pods.list(&here)).await?.items.pop();
        Ok(
            match pod.filter(|pod| pod.uid().as_deref() == Some(id.uid.as_str())) {
                Some(pod) => pod
                    .facts_with_outside()
                    .map_or(Found::NotOurs, |pod| Found::Pod(Arc::new(pod))),
                None => Found::Gone,
            },
        )
    }

    pub fn changes(&self) -> Changes {
        self.mirror.changes()
    }

    /// Returns when, since `changes` was taken, the watch has shown the Pod as deleting or lost it.
    pub async fn until_departure(&self, id: &PodId, mut changes: Changes) {
        let key = key(id);
        loop {
            changes.of(&key).await;
            if self.cached(id).is_none_or(|pod| pod.is_deleting) {
                return;
            }
        }
    }
}

pub fn key(id: &PodId) -> Key {
    Key::new(&id.namespace, &id.name)
}
