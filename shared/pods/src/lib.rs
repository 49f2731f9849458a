//! A cache of Pods that asks the API server when it is behind, as a kubelet may be ahead of it.

#![warn(missing_docs)]

use std::sync::Arc;

use keyrail_api::pod::{PodFacts, PodView};
use keyrail_fair::FairQueue;
use keyrail_kube::{CallError, Key, Mirror, Omission, Quota, Reader, Unreadable, call};
use keyrail_runtime::Server;
use keyrail_volume::{ObjectName, PodId};
use kube::{Api, Client, api::ListParams, runtime::watcher};

/// Concurrent reads of uncached Pods: in all, and for one namespace.
const READS_ON_A_NODE: (usize, usize) = (16, 4);
const READS_IN_A_SERVER: (usize, usize) = (32, 8);

/// Which Pods are watched.
pub enum Scope {
    /// Those of one node. No other node's are ever listed.
    Node(ObjectName),
    /// Those that have a node.
    Scheduled,
    /// Also those that wait for one.
    All,
}

/// Gives the facts of a Pod that is of interest.
pub type Keep = fn(&PodView) -> Option<PodFacts>;

/// What a cache keeps of a Pod: its facts, and perhaps what is worked out from them.
pub trait Entry: Send + Sync + 'static {
    /// The facts that it was made from.
    fn facts(self: Arc<Self>) -> Arc<PodFacts>;
}

impl Entry for PodFacts {
    fn facts(self: Arc<Self>) -> Arc<PodFacts> {
        self
    }
}

/// The result of looking for a Pod.
pub enum Found {
    /// It exists, and is of interest.
    Pod(Arc<PodFacts>),
    /// It exists, but has no volume of ours.
    NotOurs,
    /// It cannot be read, or is over its namespace's budget on a node.
    LeftOut(Omission),
    /// No Pod has that name and UID.
    Gone,
}

impl Found {
    /// For a caller that treats a Pod of no interest like one that is gone.
    pub fn into_pod(self) -> Result<Option<Arc<PodFacts>>, CallError> {
        match self {
            Self::Pod(pod) => Ok(Some(pod)),
            Self::NotOurs | Self::Gone => Ok(None),
            Self::LeftOut(_) => Err(CallError::Unreadable),
        }
    }
}

/// Pods, kept by a watch.
pub struct PodCache<V = PodFacts> {
    /// For scans, and for changes.
    pub mirror: Mirror<V>,
    client: Client,
    scope: Scope,
    keep: Keep,
    reads: FairQueue,
}

impl<V: Entry> PodCache<V> {
    /// Starts the watch, which keeps each Pod for which both `keep` and `entry` give something. The
    /// server is not ready until the first list has arrived.
    pub fn start(
        server: &Server,
        client: Client,
        scope: Scope,
        quota: Quota<V>,
        keep: Keep,
        entry: impl Fn(PodFacts) -> Option<V> + Send + Sync + 'static,
    ) -> Self {
        let all = watcher::Config::default();
        let (config, reads) = match &scope {
            Scope::Node(node) => (
                all.fields(&format!("spec.nodeName={node}")),
                READS_ON_A_NODE,
            ),
            Scope::Scheduled => (all.fields("spec.nodeName!="), READS_IN_A_SERVER),
            Scope::All => (all, READS_IN_A_SERVER),
        };
        let api = Api::<PodView>::all(client.clone());
        let mirror = Mirror::with_quota("Pods", api, config, quota, move |pod| entry(keep(&pod)?));
        server.readiness.require(mirror.loaded());
        Self {
            mirror,
            client,
            scope,
            keep,
            reads: FairQueue::new(reads.0, reads.1),
        }
    }

    /// The cached Pod, unless it is another Pod of the same name.
    pub fn cached(&self, id: &PodId) -> Option<Arc<PodFacts>> {
        self.named(&key(id)).filter(|pod| pod.id == *id)
    }

    /// The cached Pod with this namespace and name, whatever its UID.
    pub fn named(&self, key: &Key) -> Option<Arc<PodFacts>> {
        self.mirror.get(key).map(Entry::facts)
    }

    /// The cached Pod if it `is_current`, and else what the API server says.
    pub async fn find(
        &self,
        id: &PodId,
        is_current: impl Fn(&PodFacts) -> bool,
    ) -> Result<Found, CallError> {
        let known = || {
            let cached = self.cached(id).filter(|pod| is_current(pod));
            cached.map(Found::Pod).or_else(|| match self.scope {
                // A node could not follow such a Pod. A server only answers one question about it.
                Scope::Node(_) => self.mirror.omission(&key(id)).map(Found::LeftOut),
                Scope::Scheduled | Scope::All => None,
            })
        };
        if let Some(found) = known() {
            return Ok(found);
        }
        let _permit = self.reads.acquire(id.namespace.as_str()).await;
        if let Some(found) = known() {
            return Ok(found);
        }
        Ok(match self.read(id).await? {
            Some(Err(cause)) => Found::LeftOut(cause.into()),
            Some(Ok(pod)) => {
                (self.keep)(&pod).map_or(Found::NotOurs, |pod| Found::Pod(Arc::new(pod)))
            }
            None => Found::Gone,
        })
    }

    /// With the watch's limits on size, since a tenant writes the Pod.
    async fn read(&self, id: &PodId) -> Result<Option<Result<PodView, Unreadable>>, CallError> {
        let pods = Reader::new(Api::namespaced(self.client.clone(), id.namespace.as_str()));
        // A list and not a get: with a node in the selector, node-authorizer can allow the request
        // even if the Pod no longer exists.
        let fields = match &self.scope {
            Scope::Node(node) => format!("spec.nodeName={node},metadata.name={}", id.name),
            Scope::Scheduled | Scope::All => format!("metadata.name={}", id.name),
        };
        let (named, mut read) = (ListParams::default().fields(&fields), None);
        let listing = pods.page(&named, |item| {
            read = (item.identity.uid() == Some(id.uid.as_str())).then_some(item.object);
        });
        call(async { Ok(listing.await) }).await??;
        Ok(read)
    }
}

/// A Pod's key in a cache and in its changes.
pub fn key(id: &PodId) -> Key {
    Key::new(&id.namespace, &id.name)
}
