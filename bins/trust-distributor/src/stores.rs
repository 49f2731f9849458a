//! Reconciles every ClusterTrustStore's ConfigMaps and status, in rounds.
//!
//! A round compares all the caches once, and then writes all that differs. A work queue would
//! compare them again after each write, which is quadratic in the number of namespaces.

mod content;
mod copies;
mod plan;
mod roots;
mod status;

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use keyrail_api::cluster_trust_store::ClusterTrustStore;
use keyrail_kube::{Key, Mirror};
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{Api, Client, ResourceExt, core::PartialObjectMeta, runtime::watcher};
use tokio::time::{Instant, sleep};

use self::{
    copies::{Copies, NotWritten},
    plan::{Labelled, Plan, Sources, Write},
    roots::Roots,
};
use crate::{classes::Classes, metrics::Metrics};

const WRITES_AT_ONCE: usize = 16;
/// Time for the cache to show a round's writes. It also bounds what a tenant costs us by changing
/// its ConfigMap again and again.
const REST: Duration = Duration::from_millis(250);
const LOOK_EVERY: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(15);

struct Reconciler<'a> {
    client: &'a Client,
    classes: &'a Classes,
    metrics: &'a Metrics,
    stores: Mirror<ClusterTrustStore>,
    namespaces: Mirror<Labelled>,
    copies: Copies,
    roots: Roots,
    /// The ConfigMaps that could not be written, with the cause and the time.
    obstacles: HashMap<Key, (Notice, Instant)>,
}

pub async fn reconcile(client: &Client, classes: &Classes, metrics: &Metrics) {
    let mut it = Reconciler {
        client,
        classes,
        metrics,
        stores: watch_stores(client),
        namespaces: watch_namespaces(client),
        copies: Copies::watch(client),
        roots: Roots::new(client),
        obstacles: HashMap::new(),
    };
    let (mut stores, mut namespaces) = (it.stores.changes(), it.namespaces.changes());
    let (mut copies, mut trust) = (it.copies.changes(), classes.changes());
    tokio::join!(
        it.stores.until_loaded(),
        it.namespaces.until_loaded(),
        it.copies.until_loaded()
    );
    loop {
        it.round().await;
        sleep(REST).await;
        tokio::select! {
            () = stores.any() => {}
            () = namespaces.any() => {}
            () = copies.any() => {}
            () = it.roots.changed() => {}
            _ = trust.changed() => {}
            () = sleep(LOOK_EVERY) => {}
        }
    }
}

fn watch_stores(client: &Client) -> Mirror<ClusterTrustStore> {
    // The garbage collector takes the ConfigMaps of one that is deleted.
    let live =
        |store: ClusterTrustStore| store.metadata.deletion_timestamp.is_none().then_some(store);
    Mirror::start(
        "ClusterTrustStores",
        Api::all(client.clone()),
        watcher::Config::default(),
        live,
    )
}

fn watch_namespaces(client: &Client) -> Mirror<Labelled> {
    let live = |PartialObjectMeta::<Namespace> { metadata, .. }| {
        let namespace = Labelled {
            name: metadata.name?.try_into().ok()?,
            labels: metadata.labels.unwrap_or_default(),
        };
        metadata.deletion_timestamp.is_none().then_some(namespace)
    };
    Mirror::start(
        "Namespaces",
        Api::all(client.clone()),
        watcher::Config::default(),
        live,
    )
}

impl Reconciler<'_> {
    async fn round(&mut self) {
        let (stores, namespaces) = (self.stores.values(), self.namespaces.values());
        self.roots
            .watch_only(stores.iter().flat_map(|it| &it.spec.additional_trust_roots));
        let plan = |store: &Arc<ClusterTrustStore>| {
            let namespaces = namespaces.iter().map(AsRef::as_ref);
            Plan::new(store, self.sources(store), namespaces, |key| {
                self.copies.get(key)
            })
        };
        let plans: Vec<_> = stores.iter().map(plan).collect();
        self.write(stores.iter().zip(&plans)).await;

        let mut not_ready = 0;
        for (store, plan) in stores.iter().zip(&plans) {
            let obstacle = |write| Some((write, &self.obstacles.get(&Write::key(write, store))?.0));
            let obstacles: Vec<_> = plan.writes.iter().filter_map(obstacle).collect();
            not_ready += usize::from(plan.wanted.is_err() || !obstacles.is_empty());
            if let Err(error) = status::report(self.client, store, plan, &obstacles).await {
                tracing::warn!(%error, store = store.name_any(), "cannot write a status");
            }
        }
        self.metrics.set_not_current("ClusterTrustStore", not_ready);
    }

    fn sources(&self, store: &ClusterTrustStore) -> Result<Sources, Notice> {
        let class = |name: &String| {
            let name = ObjectName::typed(name).map_err(|fix| {
                Notice::new(
                    Reason::InvalidSpec,
                    format_args!("secretClassNames has {name:?}: {fix}"),
                )
            })?;
            self.classes.get(&name)
        };
        // All are asked for before any can fail, so that all stay in the cache.
        let classes: Vec<_> = store.spec.secret_class_names.iter().map(class).collect();
        let roots = store.spec.additional_trust_roots.iter();
        Sources::new(
            classes.into_iter().collect::<Result<_, _>>()?,
            roots
                .map(|it| self.roots.get(it))
                .chain(store.spec.public_roots.then(roots::public).map(Ok))
                .collect::<Result<_, _>>()?,
        )
    }

    /// Makes the plans' writes, except those that have failed lately.
    async fn write(&mut self, plans: impl Iterator<Item = (&Arc<ClusterTrustStore>, &Plan)>) {
        let (mut obstacles, mut due) = (HashMap::new(), Vec::new());
        for (store, plan) in plans {
            for write in &plan.writes {
                let key = write.key(store);
                match self
                    .obstacles
                    .remove(&key)
                    .filter(|it| it.1.elapsed() < RETRY_AFTER)
                {
                    Some(obstacle) => drop(obstacles.insert(key, obstacle)),
                    None => due.push((key, store, write)),
                }
            }
        }
        let copies = &self.copies;
        let mut outcomes = stream::iter(due)
            .map(async |(key, store, write)| (copies.write(store, write).await, key))
            .buffer_unordered(WRITES_AT_ONCE);
        while let Some((outcome, key)) = outcomes.next().await {
            match outcome {
                Ok(()) => self.metrics.count_write("ConfigMap"),
                Err(NotWritten::Outdated) => {}
                Err(NotWritten::Obstacle(cause)) => {
                    tracing::debug!(config_map = %key, %cause, "not written");
                    obstacles.insert(key, (cause, Instant::now()));
                }
            }
        }
        self.obstacles = obstacles;
    }
}
