//! This node's Pods. No other node's are ever listed.

use std::sync::Arc;

use keyrail_api::pod::{PodFacts, PodView};
use keyrail_fair::FairQueue;
use keyrail_kube::{CallError, Changes, Key, Mirror, Omission, Quota, Reader, call};
use keyrail_runtime::Server;
use keyrail_volume::{Notice, ObjectName, PodId};
use kube::{Api, Client, ResourceExt, api::ListParams, runtime::watcher};

/// Room for about 15,000 volumes.
const QUOTA: Quota<PodFacts> = Quota {
    mib_per_namespace: 16,
    weigh: PodFacts::weight,
};
/// Concurrent reads of uncached Pods: in all, and for one namespace.
const READS_AT_ONCE: (usize, usize) = (16, 4);

/// A cache of this node's Pods that have volumes of one binary's drivers, kept by a watch.
pub struct Pods {
    client: Client,
    node: ObjectName,
    mirror: Mirror<PodFacts>,
    reads: FairQueue,
    keep: Keep,
}

/// Gives the facts of a Pod that is of interest.
pub type Keep = fn(&PodView) -> Option<PodFacts>;

/// The result of looking for a Pod.
pub enum Found {
    /// It is on this node, and has a volume of ours.
    Pod(Arc<PodFacts>),
    /// It exists, but its spec has no Keyrail volume.
    NotOurs,
    /// It cannot be read, or is over its namespace's budget.
    LeftOut(Notice),
    /// No Pod with that name and UID is on this node.
    Gone,
}

impl Pods {
    /// Starts the watch. The server is not ready until the first list has arrived.
    pub fn start(keep: Keep, server: &Server, client: Client, node: &ObjectName) -> Self {
        let on_this_node = watcher::Config::default().fields(&format!("spec.nodeName={node}"));
        let mirror = Mirror::with_quota(
            "Pods",
            Api::<PodView>::all(client.clone()),
            on_this_node,
            QUOTA,
            move |pod| keep(&pod),
        );
        server.readiness.require(mirror.loaded());
        Self {
            client,
            node: node.clone(),
            mirror,
            reads: FairQueue::new(READS_AT_ONCE.0, READS_AT_ONCE.1),
            keep,
        }
    }

    /// Waits for the first list.
    pub async fn until_loaded(&self) {
        self.mirror.until_loaded().await;
    }

    /// Every cached Pod.
    pub fn all(&self) -> Vec<Arc<PodFacts>> {
        self.mirror.values()
    }

    /// Why a Pod that is not cached may exist all the same.
    pub fn omission(&self, id: &PodId) -> Option<Notice> {
        self.mirror.omission(&key(id)).map(left_out)
    }

    /// The cached Pod, unless it is another Pod of the same name.
    pub fn cached(&self, id: &PodId) -> Option<Arc<PodFacts>> {
        self.named(&key(id)).filter(|pod| pod.id == *id)
    }

    /// The cached Pod with this namespace and name, whatever its UID.
    pub fn named(&self, key: &Key) -> Option<Arc<PodFacts>> {
        self.mirror.get(key)
    }

    /// Looks in the cache, and then asks the API server, since the kubelet may be ahead of our
    /// watch.
    pub async fn find(&self, id: &PodId) -> Result<Found, CallError> {
        let known = || {
            self.cached(id)
                .map(Found::Pod)
                .or_else(|| self.omission(id).map(Found::LeftOut))
        };
        if let Some(found) = known() {
            return Ok(found);
        }
        let _permit = self.reads.acquire(id.namespace.as_str()).await;
        if let Some(found) = known() {
            return Ok(found);
        }
        let pods = Reader::new(Api::<PodView>::namespaced(
            self.client.clone(),
            id.namespace.as_str(),
        ));
        // A list and not a get: with our node in the selector, node-authorizer can allow the
        // request even if the Pod no longer exists.
        let here = ListParams::default().fields(&format!(
            "spec.nodeName={},metadata.name={}",
            self.node, id.name
        ));
        let mut read = None;
        call(async { Ok(pods.page(&here, |item| read = Some(item.object)).await) }).await??;
        Ok(match read {
            Some(Err(cause)) => Found::LeftOut(left_out(cause.into())),
            Some(Ok(pod)) if pod.uid().as_deref() == Some(id.uid.as_str()) => {
                (self.keep)(&pod).map_or(Found::NotOurs, |pod| Found::Pod(Arc::new(pod)))
            }
            _ => Found::Gone,
        })
    }

    /// Subscribes to changes of the cache.
    pub fn changes(&self) -> Changes {
        self.mirror.changes()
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

fn left_out(omission: Omission) -> Notice {
    Notice::new(
        omission.reason(),
        format_args!("the node's driver leaves the Pod out, because {omission}"),
    )
}

/// A Pod's key in the cache and in [`Pods::changes`].
pub fn key(id: &PodId) -> Key {
    Key::new(&id.namespace, &id.name)
}
