mod contents;
mod follow;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use keyrail_runtime::Check;
use kube::{Api, Resource, runtime::watcher};
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio_util::task::AbortOnDropHandle;

pub use self::contents::Quota;
use self::{contents::Contents, follow::Follower};
use crate::{Omission, Reader, Staleness, staleness::WatchHealth};

/// Where an object lives. The namespace is empty for a cluster-scoped one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    /// The object's namespace, or empty.
    pub namespace: String,
    /// The object's name.
    pub name: String,
}

impl Key {
    /// The key of a namespaced object.
    pub fn new(namespace: impl fmt::Display, name: impl fmt::Display) -> Self {
        Self {
            namespace: namespace.to_string(),
            name: name.to_string(),
        }
    }

    /// The key of a cluster-scoped object.
    pub fn global(name: impl fmt::Display) -> Self {
        Self::new("", name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_empty() {
            f.write_str(&self.name)
        } else {
            write!(f, "{}/{}", self.namespace, self.name)
        }
    }
}

/// A cache that a watch keeps current, with one `V` for each object of interest. The watch ends
/// when this is dropped.
///
/// While the API server is away, a mirror keeps what it last saw. No object can stop it: one that
/// cannot be read, or that is over its namespace's quota, is left out and reported.
pub struct Mirror<V> {
    shared: Arc<Shared<V>>,
    _task: AbortOnDropHandle<()>,
}

struct Shared<V> {
    contents: RwLock<Contents<V>>,
    loaded: Check,
    health: WatchHealth,
    version: AtomicU64,
    changes: broadcast::Sender<Option<Key>>,
}

impl<V: Send + Sync + 'static> Mirror<V> {
    /// Starts watching objects that no tenant can create. `keep` reduces an object to what is
    /// needed of it, or returns `None` to skip it.
    pub fn start<K>(
        name: impl Into<String>,
        api: Api<K>,
        config: watcher::Config,
        keep: impl Fn(K) -> Option<V> + Send + Sync + 'static,
    ) -> Self
    where
        K: Resource + Clone + DeserializeOwned + fmt::Debug + Send + 'static,
    {
        Self::with_quota(name, api, config, Quota::NONE, keep)
    }

    /// Like [`Self::start`], with a memory quota, for objects that tenants create.
    pub fn with_quota<K>(
        name: impl Into<String>,
        api: Api<K>,
        config: watcher::Config,
        quota: Quota<V>,
        keep: impl Fn(K) -> Option<V> + Send + Sync + 'static,
    ) -> Self
    where
        K: Resource + DeserializeOwned + Send + 'static,
    {
        let shared = Arc::new(Shared {
            contents: RwLock::new(Contents::new(quota)),
            loaded: Check::detached(name),
            health: WatchHealth::default(),
            version: AtomicU64::default(),
            changes: broadcast::Sender::new(256),
        });
        let task = tokio::spawn(
            Follower::new(shared.clone(), Reader::new(api), config, quota, keep).run(),
        );
        Self {
            shared,
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// The cached value. Before taking `None` to mean "absent", see [`Self::loaded`] and
    /// [`Self::omission`].
    pub fn get(&self, key: &Key) -> Option<Arc<V>> {
        self.shared.contents.read().get(key).cloned()
    }

    /// Why there may be an object at `key` although `get` finds none.
    pub fn omission(&self, key: &Key) -> Option<Omission> {
        self.shared.contents.read().omission(key)
    }

    /// A snapshot of all values, ordered by namespace and name.
    pub fn values(&self) -> Vec<Arc<V>> {
        self.shared
            .contents
            .read()
            .starting_at(Key::global(""))
            .map(|(_, value)| value.clone())
            .collect()
    }

    /// How many values are wanted, counting to `most` at the most. It copies nothing.
    pub fn count(&self, most: usize, is_wanted: impl Fn(&V) -> bool) -> usize {
        let contents = self.shared.contents.read();
        let all = contents.starting_at(Key::global(""));
        all.filter(|(_, value)| is_wanted(value)).take(most).count()
    }

    /// A snapshot of all values, with their keys.
    pub fn entries(&self) -> Vec<(Key, Arc<V>)> {
        self.select(|_, _| true)
    }

    /// The entries that `is_wanted` accepts. It scans the whole cache under a read lock.
    pub fn select(&self, is_wanted: impl Fn(&Key, &V) -> bool) -> Vec<(Key, Arc<V>)> {
        let contents = self.shared.contents.read();
        let wanted = contents
            .starting_at(Key::global(""))
            .filter(|(key, value)| is_wanted(key, value));
        wanted
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }

    /// Like [`Self::select`], but scans only one namespace.
    pub fn select_in(&self, namespace: &str, is_wanted: impl Fn(&V) -> bool) -> Vec<(Key, Arc<V>)> {
        let contents = self.shared.contents.read();
        let here = contents
            .starting_at(Key::new(namespace, ""))
            .take_while(|(key, _)| key.namespace == namespace);
        here.filter(|(_, value)| is_wanted(value))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }

    /// Pending until the first list is complete. Before that, "not here" does not mean "absent".
    pub fn loaded(&self) -> &Check {
        &self.shared.loaded
    }

    /// Why the contents may be out of date, for a reader that must not act on stale data.
    pub fn staleness(&self) -> Option<Staleness> {
        self.shared.health.staleness()
    }

    /// The resource version of the last list or change. Read after [`Self::get`], it dates an
    /// absence.
    pub fn version(&self) -> u64 {
        self.shared.version.load(Ordering::SeqCst)
    }

    /// Waits until the first list is complete.
    pub async fn until_loaded(&self) {
        let mut changes = self.changes();
        while self.loaded().cause().is_some() {
            changes.next().await;
        }
    }

    /// Whether the API server does not serve the kind at all, as when its CRD is not installed.
    pub fn kind_is_missing(&self) -> bool {
        self.shared.contents.read().kind_is_missing
    }

    /// Subscribes to changes, also of [`Self::loaded`]. Call it before reading the cache, so that none is missed.
    pub fn changes(&self) -> Changes {
        Changes(self.shared.changes.subscribe())
    }
}

/// A subscription to a mirror's changes. A reader that falls behind is told that anything may have
/// changed.
pub struct Changes(broadcast::Receiver<Option<Key>>);

impl Changes {
    /// The key of the next object to change, or `None` when any of them may have.
    pub async fn next(&mut self) -> Option<Key> {
        match self.0.recv().await {
            Ok(change) => change,
            Err(RecvError::Lagged(_)) => None,
            Err(RecvError::Closed) => std::future::pending().await,
        }
    }

    /// Returns when the object at `key` may have changed.
    pub async fn of(&mut self, key: &Key) {
        while self.next().await.is_some_and(|changed| changed != *key) {}
    }

    /// Returns after one or more changes, and forgets all that are queued.
    pub async fn any(&mut self) {
        self.next().await;
        self.0 = self.0.resubscribe();
    }
}
