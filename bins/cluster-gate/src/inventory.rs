//! Caches which Secrets, ConfigMaps and SecretProviderClasses exist, and their keys. It holds no
//! values.

mod names;

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keyrail_api::{
    gate::{Kind, Need},
    secrets_store::SecretSync,
};
use keyrail_bus::Bus;
use keyrail_fair::weight;
use keyrail_kube::{Changes, Key, Mirror, Quota, Staleness, call};
use kube::{
    Api, Client,
    api::{ApiResource, GroupVersionKind},
    runtime::watcher,
};
use names::NamesView;
use tokio::time::sleep;

use crate::{
    classes,
    verdict::{Dependency, Lookup, Names, Unmet, Verdict, judge},
};

/// For each kind. Room for about 30,000 objects with a few keys.
const QUOTA: Quota<Names> = Quota {
    mib_per_namespace: 32,
    weigh: |names| weight::of_map(names.iter().map(|name| (name, ""))),
};
const SYNCS: Quota<String> = Quota {
    mib_per_namespace: 8,
    weigh: String::len,
};
/// Small, because a list includes the values, and each object may have 1 MiB of them.
pub const PAGE_SIZE: u32 = 25;
const MAX_CONCURRENT_READS: usize = 8;
/// Well within the webhooks' timeout, after which the API server would decide without us.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Inventory {
    client: Client,
    pub bus: Bus,
    caches: [KindCache; 3],
    /// What each SecretSync says of its Secret.
    syncs: Mirror<String>,
}

struct KindCache {
    kind: Kind,
    resource: ApiResource,
    mirror: Mirror<Names>,
}

impl From<Staleness> for Unmet {
    fn from(staleness: Staleness) -> Self {
        match staleness {
            Staleness::Listing => Self::Pending,
            Staleness::Broken(error) => Self::Unreadable(error.to_string()),
        }
    }
}

impl Inventory {
    pub fn start(client: &Client, bus: Bus) -> Self {
        let provider =
            GroupVersionKind::gvk("secrets-store.csi.x-k8s.io", "v1", "SecretProviderClass");
        let kinds = [
            (Kind::Secret, ApiResource::erase::<Secret>(&())),
            (Kind::ConfigMap, ApiResource::erase::<ConfigMap>(&())),
            (
                Kind::SecretProviderClass,
                ApiResource::from_gvk_with_plural(&provider, "secretproviderclasses"),
            ),
        ];
        let caches = kinds.map(|(kind, resource)| {
            let api = Api::all_with(client.clone(), &resource);
            let config = watcher::Config::default().page_size(PAGE_SIZE);
            let mirror =
                Mirror::with_quota(&resource.plural, api, config, QUOTA, |view: NamesView| {
                    Some(view.into_names())
                });
            KindCache {
                kind,
                resource,
                mirror,
            }
        });
        let says = |sync: SecretSync| {
            Some(sync.fault().map_or("it is on its way".to_owned(), |it| {
                format!("{:.600}", it.message)
            }))
        };
        Self {
            syncs: Mirror::with_quota(
                "SecretSyncs",
                Api::all(client.clone()),
                watcher::Config::default(),
                SYNCS,
                says,
            ),
            client: client.clone(),
            bus,
            caches,
        }
    }

    pub fn changes(&self) -> impl Iterator<Item = Changes> {
        self.caches.iter().map(|cache| cache.mirror.changes())
    }

    fn cache(&self, kind: Kind) -> Option<&KindCache> {
        self.caches.iter().find(|cache| cache.kind == kind)
    }

    /// Looks in the caches only. SecretClasses are not cached here, and are always `Pending`.
    pub fn cached(&self, dependency: &Dependency) -> Lookup {
        let mirror = &self.cache(dependency.kind).ok_or(Unmet::Pending)?.mirror;
        mirror.staleness().map_or(Ok(()), Err)?;
        let key = Key::new(&dependency.namespace, &dependency.name);
        mirror.get(&key).ok_or_else(|| {
            mirror.omission(&key).map_or_else(
                || self.absent(dependency),
                |it| Unmet::Unreadable(it.to_string()),
            )
        })
    }

    fn absent(&self, dependency: &Dependency) -> Unmet {
        let sync = self
            .syncs
            .get(&Key::new(&dependency.namespace, &dependency.name));
        let sync = sync.filter(|_| dependency.kind == Kind::Secret);
        sync.map_or(Unmet::Absent, |it| Unmet::Unsynced(it.to_string()))
    }

    async fn read(&self, dependency: &Dependency) -> Lookup {
        let Some(cache) = self.cache(dependency.kind) else {
            return classes::ask(&self.bus, dependency).await;
        };
        let api = Api::<NamesView>::namespaced_with(
            self.client.clone(),
            dependency.namespace.as_str(),
            &cache.resource,
        );
        match call(api.get(dependency.name.as_str())).await {
            Ok(view) => Ok(Arc::new(view.into_names())),
            Err(error) if error.is_not_found() => Err(self.absent(dependency)),
            Err(error) => Err(Unmet::Unreadable(error.to_string())),
        }
    }

    /// Judges from the caches, then confirms each miss with the API server or the issuer. A Secret
    /// that was applied a moment before its Deployment must not be called missing.
    pub async fn judge_now(
        &self,
        namespace: &str,
        needs: &[Need],
        providers: &[String],
    ) -> Verdict {
        let first = judge(namespace, needs, providers, |dependency| {
            self.cached(dependency)
        });
        if first.is_met() {
            return first;
        }
        let mut fresh: HashMap<Dependency, Lookup> = HashMap::new();
        for need in first.needs() {
            let places = [namespace].into_iter().chain(need.or_in.as_deref());
            fresh.extend(
                places
                    .filter_map(|it| Dependency::of(need, it))
                    .map(|it| (it, Err(Unmet::Pending))),
            );
        }
        let providers_too = providers
            .iter()
            .filter_map(|name| Dependency::new(Kind::SecretProviderClass, namespace, name));
        fresh.extend(providers_too.map(|dependency| (dependency, Err(Unmet::Pending))));
        let reads: Vec<_> = (fresh.keys().cloned())
            .map(|dependency| async move { (self.read(&dependency).await, dependency) })
            .collect();
        let lookups: Vec<_> = stream::iter(reads)
            .buffer_unordered(MAX_CONCURRENT_READS)
            .take_until(sleep(READ_TIMEOUT))
            .collect()
            .await;
        fresh.extend(
            lookups
                .into_iter()
                .map(|(lookup, dependency)| (dependency, lookup)),
        );
        judge(namespace, needs, providers, |dependency| {
            fresh
                .get(dependency)
                .cloned()
                .unwrap_or_else(|| self.cached(dependency))
        })
    }
}
