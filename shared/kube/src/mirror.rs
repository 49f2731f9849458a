use std::{collections::BTreeMap, fmt, pin::pin, sync::Arc, time::Duration};

use futures::StreamExt;
use keyrail_runtime::Check;
use kube::{
    Api, Resource, ResourceExt,
    runtime::watcher::{self, Event},
};
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio_util::task::AbortOnDropHandle;

use crate::{CallError, Doubt, doubt::Currency};

const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
/// Also how soon a CRD that is installed late is noticed.
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// Where an object lives. The namespace is empty for a cluster-scoped one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: impl fmt::Display, name: impl fmt::Display) -> Self {
        Self {
            namespace: namespace.to_string(),
            name: name.to_string(),
        }
    }

    pub fn global(name: impl fmt::Display) -> Self {
        Self::new("", name)
    }

    fn of(object: &impl Resource) -> Self {
        Self {
            namespace: object.namespace().unwrap_or_default(),
            name: object.name_any(),
        }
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

/// A watch, kept in memory as one `V` for each object of interest. It ends when dropped.
///
/// While the API server is away, a mirror keeps what it last saw.
pub struct Mirror<V> {
    shared: Arc<Shared<V>>,
    _task: AbortOnDropHandle<()>,
}

struct Shared<V> {
    contents: RwLock<Contents<V>>,
    loaded: Check,
    currency: Currency,
    changes: broadcast::Sender<Option<Key>>,
}

struct Contents<V> {
    values: BTreeMap<Key, Arc<V>>,
    kind_is_missing: bool,
}

impl<V: Send + Sync + 'static> Mirror<V> {
    /// Starts watching. `keep` reduces an object to what is needed of it, or passes it over.
    pub fn start<K>(
        name: impl Into<String>,
        api: Api<K>,
        config: watcher::Config,
        keep: impl Fn(K) -> Option<V> + Send + Sync + 'static,
    ) -> Self
    where
        K: Resource + Clone + DeserializeOwned + fmt::Debug + Send + 'static,
    {
        let shared = Arc::new(Shared {
            contents: RwLock::new(Contents {
                values: BTreeMap::new(),
                kind_is_missing: false,
            }),
            loaded: Check::detached(name),
            currency: Currency::default(),
            changes: broadcast::Sender::new(256),
        });
        let task = tokio::spawn(shared.clone().follow(api, config, keep));
        Self {
            shared,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub fn get(&self, key: &Key) -> Option<Arc<V>> {
        self.shared.contents.read().values.get(key).cloned()
    }

    pub fn values(&self) -> Vec<Arc<V>> {
        self.shared
            .contents
            .read()
            .values
            .values()
            .cloned()
            .collect()
    }

    pub fn entries(&self) -> Vec<(Key, Arc<V>)> {
        self.select(|_, _| true)
    }

    pub fn select(&self, is_wanted: impl Fn(&Key, &V) -> bool) -> Vec<(Key, Arc<V>)> {
        let contents = self.shared.contents.read();
        contents
            .values
            .iter()
            .filter(|(key, value)| is_wanted(key, value))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }

    /// The same within one namespace, at a cost that the others do not add to.
    pub fn select_in(&self, namespace: &str, is_wanted: impl Fn(&V) -> bool) -> Vec<(Key, Arc<V>)> {
        let contents = self.shared.contents.read();
        let here = contents
            .values
            .range(Key::new(namespace, "")..)
            .take_while(|(key, _)| key.namespace == namespace);
        here.filter(|(_, value)| is_wanted(value))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }

    /// Pending until the first list is complete. Before that, "not here" does not mean "absent".
    pub fn loaded(&self) -> &Check {
        &self.shared.loaded
    }

    /// Why the contents may be out of date, for a reader that must not act on old news.
    pub fn doubt(&self) -> Option<Doubt> {
        self.shared.currency.doubt()
    }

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

    /// The changes from now on. Take this before looking, and none is missed.
    pub fn changes(&self) -> Changes {
        Changes(self.shared.changes.subscribe())
    }
}

impl<V> Shared<V> {
    async fn follow<K>(
        self: Arc<Self>,
        api: Api<K>,
        config: watcher::Config,
        keep: impl Fn(K) -> Option<V>,
    ) where
        K: Resource + Clone + DeserializeOwned + fmt::Debug + Send + 'static,
    {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let mut events = pin!(watcher::watcher(api.clone(), config.clone()));
            let mut listed = BTreeMap::new();
            while let Some(event) = events.next().await {
                match event.map_err(call_error) {
                    Ok(Event::Init) => {
                        listed.clear();
                        // Asking again for a kind that is missing casts no doubt on its absence.
                        if !self.contents.read().kind_is_missing {
                            self.currency.listing();
                        }
                    }
                    Ok(Event::InitApply(object)) => {
                        let key = Key::of(&object);
                        listed.extend(keep(object).map(|value| (key, Arc::new(value))));
                    }
                    Ok(Event::InitDone) => {
                        self.replace(Contents {
                            values: std::mem::take(&mut listed),
                            kind_is_missing: false,
                        });
                        pause = SHORTEST_PAUSE;
                    }
                    Ok(Event::Apply(object)) => self.update(Key::of(&object), keep(object)),
                    Ok(Event::Delete(object)) => self.update(Key::of(&object), None),
                    // A kind that comes back is a new one: start over with a list.
                    Err(error) if error.is_not_found() => break,
                    Err(error) => {
                        self.note(&error, api.resource_url());
                        tokio::time::sleep(pause).await;
                        pause = LONGEST_PAUSE.min(pause * 2);
                    }
                }
            }
            if !self.contents.read().kind_is_missing {
                self.replace(Contents {
                    values: BTreeMap::new(),
                    kind_is_missing: true,
                });
            }
            tokio::time::sleep(LONGEST_PAUSE).await;
        }
    }

    fn replace(&self, contents: Contents<V>) {
        *self.contents.write() = contents;
        self.currency.current();
        self.loaded.pass();
        let _ = self.changes.send(None);
    }

    fn update(&self, key: Key, value: Option<V>) {
        let changed = match value {
            Some(value) => {
                self.contents
                    .write()
                    .values
                    .insert(key.clone(), Arc::new(value));
                true
            }
            None => self.contents.write().values.remove(&key).is_some(),
        };
        self.currency.current();
        if changed {
            let _ = self.changes.send(Some(key));
        }
    }

    fn note(&self, error: &CallError, url: &str) {
        self.currency.failed(error);
        match error {
            _ if self.loaded.cause().is_some() => self.loaded.pend(error),
            CallError::Status { code: 410, .. } => {
                tracing::debug!(url, "the watch is too old, and is listed anew")
            }
            _ => tracing::warn!(url, %error, "the watch broke, and is tried again"),
        }
    }
}

fn call_error(error: watcher::Error) -> CallError {
    use watcher::Error::{
        InitialListFailed, NoResourceVersion, WatchError, WatchFailed, WatchStartFailed,
    };
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
        WatchError(status) => kube::Error::Api(status).into(),
        NoResourceVersion => CallError::Unreadable,
    }
}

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
