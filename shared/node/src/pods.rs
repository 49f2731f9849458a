//! This node's Pods. No other node's are ever listed.

use std::sync::Arc;

use keyrail_api::pod::PodFacts;
use keyrail_kube::{CallError, Changes, Key, Omission, Quota};
pub use keyrail_pods::{Found, Keep, key};
use keyrail_pods::{PodCache, Scope};
use keyrail_runtime::Server;
use keyrail_volume::{Notice, ObjectName, PodId};
use kube::Client;

/// Room for about 15,000 volumes.
const QUOTA: Quota<PodFacts> = Quota {
    mib_per_namespace: 16,
    weigh: PodFacts::weight,
};

/// A cache of this node's Pods that have volumes of one binary's drivers, kept by a watch.
pub struct Pods(PodCache);

impl Pods {
    /// Starts the watch. The server is not ready until the first list has arrived.
    pub fn start(keep: Keep, server: &Server, client: Client, node: &ObjectName) -> Self {
        let scope = Scope::Node(node.clone());
        Self(PodCache::start(server, client, scope, QUOTA, keep, Some))
    }

    /// Waits for the first list.
    pub async fn until_loaded(&self) {
        self.0.mirror.until_loaded().await;
    }

    /// Every cached Pod.
    pub fn all(&self) -> Vec<Arc<PodFacts>> {
        self.0.mirror.values()
    }

    /// Why a Pod that is not cached may exist all the same.
    pub fn omission(&self, id: &PodId) -> Option<Notice> {
        self.0.mirror.omission(&key(id)).map(left_out)
    }

    /// The cached Pod, unless it is another Pod of the same name.
    pub fn cached(&self, id: &PodId) -> Option<Arc<PodFacts>> {
        self.0.cached(id)
    }

    /// The cached Pod with this namespace and name, whatever its UID.
    pub fn named(&self, key: &Key) -> Option<Arc<PodFacts>> {
        self.0.named(key)
    }

    /// Looks in the cache, and then asks the API server, since the kubelet may be ahead of our
    /// watch.
    pub async fn find(&self, id: &PodId) -> Result<Found, CallError> {
        self.0.find(id, |_| true).await
    }

    /// Subscribes to changes of the cache.
    pub fn changes(&self) -> Changes {
        self.0.mirror.changes()
    }

    /// Waits for a change, later than the subscription `changes`, that leaves the Pod deleting or
    /// no longer cached.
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

pub(crate) fn left_out(omission: Omission) -> Notice {
    Notice::new(
        omission.reason(),
        format_args!("the node's driver leaves the Pod out, because {omission}"),
    )
}
