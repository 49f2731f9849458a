//! What exists, by name and key.

mod names;

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keyrail_api::gate::{Kind, Need};
use keyrail_bus::Bus;
use keyrail_kube::{Changes, Doubt, Key, Mirror, call};
use kube::{
    Api, Client,
    api::{ApiResource, GroupVersionKind},
    runtime::watcher,
};
use names::NamesView;
use tokio::time::sleep;

use crate::{
    classes,
    verdict::{Lack, Names, Sight, Thing, Verdict, judge},
};

/// A page is in memory whole, values and all, and an object may have 1 MiB of them.
const PAGE_SIZE: u32 = 25;
const READS_AT_ONCE: usize = 8;
/// Well within the webhooks' timeout, after which the API server would decide without us.
const READING_TIME: Duration = Duration::from_secs(2);

pub struct Inventory {
    client: Client,
    pub bus: Bus,
    shelves: [Shelf; 3],
}

struct Shelf {
    kind: Kind,
    resource: ApiResource,
    mirror: Mirror<Names>,
}

impl From<Doubt> for Lack {
    fn from(doubt: Doubt) -> Self {
        match doubt {
            Doubt::Listing => Self::Pending,
            Doubt::Broken(error) => Self::Unreadable(error.to_string()),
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
        let shelves = kinds.map(|(kind, resource)| {
            let (api, config) = (
                Api::all_with(client.clone(), &resource),
                watcher::Config::default().page_size(PAGE_SIZE),
            );
            let mirror = Mirror::start(&resource.plural, api, config, |view: NamesView| {
                Some(view.into_names())
            });
            Shelf {
                kind,
                resource,
                mirror,
            }
        });
        Self {
            client: client.clone(),
            bus,
            shelves,
        }
    }

    pub fn changes(&self) -> impl Iterator<Item = Changes> {
        self.shelves.iter().map(|shelf| shelf.mirror.changes())
    }

    fn shelf(&self, kind: Kind) -> Option<&Shelf> {
        self.shelves.iter().find(|shelf| shelf.kind == kind)
    }

    /// What the watches say. They do not know SecretClasses.
    pub fn cached(&self, thing: &Thing) -> Sight {
        let mirror = &self.shelf(thing.kind).ok_or(Lack::Pending)?.mirror;
        mirror.doubt().map_or(Ok(()), Err)?;
        mirror
            .get(&Key::new(&thing.namespace, &thing.name))
            .ok_or(Lack::Absent)
    }

    async fn read(&self, thing: &Thing) -> Sight {
        let Some(shelf) = self.shelf(thing.kind) else {
            return classes::ask(&self.bus, thing).await;
        };
        let api = Api::<NamesView>::namespaced_with(
            self.client.clone(),
            thing.namespace.as_str(),
            &shelf.resource,
        );
        match call(api.get(thing.name.as_str())).await {
            Ok(view) => Ok(Arc::new(view.into_names())),
            Err(error) if error.is_not_found() => Err(Lack::Absent),
            Err(error) => Err(Lack::Unreadable(error.to_string())),
        }
    }

    /// Judges from the watches, and asks about whatever they do not show as there. A Secret that
    /// was applied a moment before its Deployment must not be called missing.
    pub async fn judge_now(
        &self,
        namespace: &str,
        needs: &[Need],
        providers: &[String],
    ) -> Verdict {
        let first = judge(namespace, needs, providers, |thing| self.cached(thing));
        if first.is_met() {
            return first;
        }
        let mut fresh: HashMap<Thing, Sight> = HashMap::new();
        for need in first.needs() {
            let places = [namespace].into_iter().chain(need.or_in.as_deref());
            fresh.extend(
                places
                    .filter_map(|it| Thing::new(need.kind, it, &need.name))
                    .map(|it| (it, Err(Lack::Pending))),
            );
        }
        let providers_too = providers
            .iter()
            .filter_map(|name| Thing::new(Kind::SecretProviderClass, namespace, name));
        fresh.extend(providers_too.map(|thing| (thing, Err(Lack::Pending))));
        let reads: Vec<_> = (fresh.keys().cloned())
            .map(|thing| async move { (self.read(&thing).await, thing) })
            .collect();
        let sights: Vec<_> = stream::iter(reads)
            .buffer_unordered(READS_AT_ONCE)
            .take_until(sleep(READING_TIME))
            .collect()
            .await;
        fresh.extend(sights.into_iter().map(|(sight, thing)| (thing, sight)));
        judge(namespace, needs, providers, |thing| {
            fresh
                .get(thing)
                .cloned()
                .unwrap_or_else(|| self.cached(thing))
        })
    }
}
