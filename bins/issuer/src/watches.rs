//! The Secrets and ConfigMaps that classes name. Each has a watch of its own, so no other is ever
//! read.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keyrail_fair::weight;
use keyrail_kube::{Key, Mirror};
use keyrail_volume::{Notice, Reason};
use kube::{Api, Client, api::ObjectMeta, runtime::watcher};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{access::SecretAccess, signal::Signal};

/// How long a question waits for a watch that has only just started.
const FIRST_LIST: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ObjectRef {
    Secret(Key),
    ConfigMap(Key),
}

impl fmt::Display for ObjectRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Secret(key) => write!(f, "Secret {key}"),
            Self::ConfigMap(key) => write!(f, "ConfigMap {key}"),
        }
    }
}

#[derive(Default)]
pub struct ObjectData {
    pub metadata: ObjectMeta,
    pub data: BTreeMap<String, Vec<u8>>,
    pub last_write: Timestamp,
}

impl ObjectData {
    fn new(mut metadata: ObjectMeta, data: BTreeMap<String, Vec<u8>>) -> Self {
        let writes = metadata
            .managed_fields
            .take()
            .into_iter()
            .flatten()
            .filter_map(|entry| entry.time);
        Self {
            last_write: writes.map(|time| time.0).max().unwrap_or_default(),
            metadata,
            data,
        }
    }

    /// About how many bytes it takes.
    pub fn weight(&self) -> usize {
        weight::of_json(&self.metadata) + weight::of_map(&self.data)
    }

    /// Changes whenever the object does, and tells nothing of its data.
    pub fn version(&self) -> String {
        [&self.metadata.uid, &self.metadata.resource_version]
            .map(|part| part.as_deref().unwrap_or_default())
            .join("/")
    }

    /// Grows with each write, also across a deletion.
    pub fn resource_version(&self) -> u64 {
        resource_version(&self.metadata)
    }
}

pub fn resource_version(metadata: &ObjectMeta) -> u64 {
    let version = metadata.resource_version.as_ref();
    version.and_then(|it| it.parse().ok()).unwrap_or_default()
}

impl From<Secret> for ObjectData {
    fn from(Secret { metadata, data, .. }: Secret) -> Self {
        let data = data
            .into_iter()
            .flatten()
            .map(|(key, value)| (key, value.0))
            .collect();
        Self::new(metadata, data)
    }
}

impl From<ConfigMap> for ObjectData {
    fn from(
        ConfigMap {
            metadata,
            data,
            binary_data,
            ..
        }: ConfigMap,
    ) -> Self {
        let text = data
            .into_iter()
            .flatten()
            .map(|(key, value)| (key, value.into_bytes()));
        let data = text
            .chain(
                binary_data
                    .into_iter()
                    .flatten()
                    .map(|(key, value)| (key, value.0)),
            )
            .collect();
        Self::new(metadata, data)
    }
}

struct Watch<V> {
    mirror: Arc<Mirror<V>>,
    used: Instant,
    _signalling: AbortOnDropHandle<()>,
}

/// What all [`Watches`] share.
#[derive(Clone)]
pub struct Watcher {
    pub client: Client,
    pub access: SecretAccess,
    /// Raised when any of their objects changes.
    pub changed: Signal,
}

pub struct Watches<V> {
    watcher: Watcher,
    read: fn(ObjectData) -> V,
    open: Mutex<HashMap<ObjectRef, Watch<V>>>,
}

impl<V: Send + Sync + 'static> Watches<V> {
    pub fn new(watcher: &Watcher, read: fn(ObjectData) -> V) -> Self {
        Self {
            watcher: watcher.clone(),
            read,
            open: Mutex::default(),
        }
    }

    /// What the object holds, or `None` if it does not exist. An error says why that is not known.
    pub fn peek(&self, object: &ObjectRef) -> Result<Option<Arc<V>>, Notice> {
        let (ObjectRef::Secret(key) | ObjectRef::ConfigMap(key), watch) =
            (object, self.watch(object)?);
        let reason = if watch.loaded().is_starting() {
            Reason::Starting
        } else {
            Reason::KeyrailUnavailable
        };
        match watch.loaded().cause() {
            None => Ok(watch.get(key)),
            Some(cause) => Err(Notice::new(
                reason,
                format_args!("the issuer has not read {object} yet ({cause})"),
            )),
        }
    }

    /// The resource version at which the watch last saw a change, which may be the object's deletion.
    pub fn version(&self, object: &ObjectRef) -> u64 {
        self.watch(object).map_or(0, |it| it.version())
    }

    pub fn is_broken(&self, object: &ObjectRef) -> bool {
        self.watch(object).is_ok_and(|it| it.staleness().is_some())
    }

    pub async fn warm_up(&self, object: &ObjectRef) {
        if let Ok(watch) = self.watch(object)
            && watch.loaded().is_starting()
        {
            let _ = timeout(FIRST_LIST, watch.until_loaded()).await;
        }
    }

    pub fn close_unused(&self, since: Instant) {
        self.open.lock().retain(|_, watch| watch.used >= since);
    }

    fn watch(&self, object: &ObjectRef) -> Result<Arc<Mirror<V>>, Notice> {
        if let ObjectRef::Secret(key) = object {
            self.watcher.access.check(&key.namespace)?;
        }
        let mut open = self.open.lock();
        let watch = open.entry(object.clone()).or_insert_with(|| {
            let mirror = self.start(object);
            let (mut changes, changed) = (mirror.changes(), self.watcher.changed.clone());
            let signalling = tokio::spawn(async move {
                loop {
                    changed.raise();
                    changes.any().await;
                }
            });
            Watch {
                mirror: Arc::new(mirror),
                used: Instant::now(),
                _signalling: AbortOnDropHandle::new(signalling),
            }
        });
        watch.used = Instant::now();
        Ok(watch.mirror.clone())
    }

    fn start(&self, object: &ObjectRef) -> Mirror<V> {
        let (ObjectRef::Secret(key) | ObjectRef::ConfigMap(key)) = object;
        let (name, client, read) = (object.to_string(), self.watcher.client.clone(), self.read);
        let by_name = watcher::Config::default().fields(&format!("metadata.name={}", key.name));
        match object {
            ObjectRef::Secret(_) => Mirror::start(
                name,
                Api::namespaced(client, &key.namespace),
                by_name,
                move |it: Secret| Some(read(it.into())),
            ),
            ObjectRef::ConfigMap(_) => Mirror::start(
                name,
                Api::namespaced(client, &key.namespace),
                by_name,
                move |it: ConfigMap| Some(read(it.into())),
            ),
        }
    }
}
