//! A cache for a kind whose objects can be large, and of which a process needs only a few.

use std::{collections::HashMap, sync::Arc, time::Duration};

use k8s_openapi::NamespaceResourceScope;
use keyrail_fair::FairQueue;
use keyrail_runtime::Check;
use kube::{Api, Client, Resource, ResourceExt, core::PartialObjectMeta, runtime::watcher};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::{CallError, Changes, Key, Mirror, Omission, Quota, Reader};

/// The names and versions of about 30,000 objects.
const INDEX_MIB: usize = 8;
/// Longer than the time between two checks of a running Pod's volume.
const KEEP_UNUSED_FOR: Duration = Duration::from_secs(600);
/// When a namespace is over its quota, entries unused for this long are evicted.
const GIVE_WAY_AFTER: Duration = Duration::from_secs(90);
const READS_AT_ONCE: usize = 8;

/// Watches only metadata, and fetches each version of an object when it is first asked for.
pub struct OnDemand<K, V> {
    client: Client,
    versions: Mirror<String>,
    quota: Quota<V>,
    keep: fn(K) -> V,
    /// By namespace and name.
    fetched: Mutex<HashMap<String, HashMap<String, Fetched<V>>>>,
    /// One read at a time for each namespace, so that concurrent requests for an object share a
    /// read.
    reads: FairQueue,
}

struct Fetched<V> {
    /// As the watch had it before the read, so the value is at least this new.
    version: Arc<String>,
    value: Result<Arc<V>, Omission>,
    /// The value's size, kept even if the value did not fit.
    weight: usize,
    used: Instant,
}

/// Why an object that may exist cannot be returned.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotLoaded {
    /// It is unreadable, or its namespace is over its quota.
    #[error(transparent)]
    Omitted(#[from] Omission),
    /// Fetching it from the API server failed.
    #[error(transparent)]
    Call(#[from] CallError),
}

impl<K, V> OnDemand<K, V>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + DeserializeOwned
        + Send
        + 'static,
{
    /// Starts watching metadata in all namespaces. `keep` reduces a fetched object to what is
    /// needed of it, and `name` is for logs and probes.
    pub fn start(name: &str, client: Client, quota: Quota<V>, keep: fn(K) -> V) -> Self {
        let (api, config) = (
            Api::<PartialObjectMeta<K>>::all(client.clone()),
            watcher::Config::default(),
        );
        let index = Quota {
            mib_per_namespace: INDEX_MIB,
            weigh: String::len,
        };
        let versions =
            Mirror::with_quota(name, api, config, index, |object| object.resource_version());
        Self {
            client,
            versions,
            quota,
            keep,
            fetched: Mutex::default(),
            reads: FairQueue::new(READS_AT_ONCE, 1),
        }
    }

    /// The object, or `None` if it does not exist.
    pub async fn get(&self, key: &Key) -> Result<Option<Arc<V>>, NotLoaded> {
        if let Some(known) = self.known(key) {
            return Ok(known?);
        }
        let _permit = self.reads.acquire(&key.namespace).await;
        let (known, version) = (self.known(key), self.versions.get(key));
        let (None, Some(version)) = (&known, version) else {
            return Ok(known.transpose()?.flatten());
        };
        let reader = Reader::new(Api::<K>::namespaced(self.client.clone(), &key.namespace));
        let Some(object) = reader.get(&key.name).await? else {
            return Ok(None);
        };
        Ok(Some(self.store(
            key,
            version,
            object.map(self.keep).map_err(Omission::from),
        )?))
    }

    /// The object's resource version, if it exists.
    pub fn version(&self, key: &Key) -> Option<Arc<String>> {
        self.versions.get(key)
    }

    /// The object, if it has been fetched already.
    pub fn peek(&self, key: &Key) -> Option<Arc<V>> {
        self.known(key)?.ok()?
    }

    /// `None` if it would take a read to tell.
    fn known(&self, key: &Key) -> Option<Result<Option<Arc<V>>, Omission>> {
        let Some(version) = self.versions.get(key) else {
            return Some(self.versions.omission(key).map_or(Ok(None), Err));
        };
        let mut fetched = self.fetched.lock();
        let namespace = fetched.get_mut(&key.namespace)?;
        let entry = namespace
            .get_mut(&key.name)
            .filter(|entry| entry.version == version)?;
        entry.used = Instant::now();
        let (value, weight) = (entry.value.clone(), entry.weight);
        let fits_now =
            matches!(value, Err(Omission::OverBudget(_))) && self.make_room(key, namespace, weight);
        (!fits_now).then(|| value.map(Some))
    }

    fn store(
        &self,
        key: &Key,
        version: Arc<String>,
        value: Result<V, Omission>,
    ) -> Result<Arc<V>, Omission> {
        let mut fetched = self.fetched.lock();
        fetched.retain(|_, entries| {
            entries.retain(|_, entry| entry.used.elapsed() < KEEP_UNUSED_FOR);
            !entries.is_empty()
        });
        let namespace = fetched.entry(key.namespace.clone()).or_default();
        namespace.remove(&key.name);
        let weight = value.as_ref().map_or(0, self.quota.weigh);
        let value = match self.make_room(key, namespace, weight) {
            true => value.map(Arc::new),
            false => Err(Omission::OverBudget(self.quota.mib_per_namespace)),
        };
        namespace.insert(
            key.name.clone(),
            Fetched {
                version,
                value: value.clone(),
                weight,
                used: Instant::now(),
            },
        );
        value
    }

    /// Says whether `weight` fits beside the other objects of the namespace.
    fn make_room(
        &self,
        key: &Key,
        namespace: &mut HashMap<String, Fetched<V>>,
        weight: usize,
    ) -> bool {
        let fits = |namespace: &HashMap<_, Fetched<V>>| {
            let held = namespace
                .values()
                .filter(|entry| entry.value.is_ok())
                .map(|entry| entry.weight);
            held.sum::<usize>() + weight <= self.quota.mib_per_namespace << 20
        };
        if !fits(namespace) {
            let is_current = |name, entry: &Fetched<V>| {
                self.versions
                    .get(&Key::new(&key.namespace, name))
                    .is_some_and(|now| now == entry.version)
            };
            namespace.retain(|name, entry| {
                entry.used.elapsed() < GIVE_WAY_AFTER && is_current(name.clone(), entry)
            });
        }
        fits(namespace)
    }

    /// Pending until the first list of metadata is complete.
    pub fn loaded(&self) -> &Check {
        self.versions.loaded()
    }

    /// Waits until the first list of metadata is complete.
    pub async fn until_loaded(&self) {
        self.versions.until_loaded().await;
    }

    /// Subscribes to changes of all objects of the kind, fetched or not.
    pub fn changes(&self) -> Changes {
        self.versions.changes()
    }
}
