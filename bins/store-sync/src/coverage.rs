//! Warns a Pod if its node, or every node it could run on, lacks its CSI driver or provider.
//!
//! It only warns. A Pod that was held back would not make an autoscaler add the node that it needs.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::join_all};
use k8s_openapi::api::{apps::v1::DaemonSet, storage::v1::CSINode};
use keyrail_api::{
    coverage::{Need, NodeFacts, Supplier, explain},
    node::NodeView,
    pod::{self, PodFacts},
    secrets_store::DRIVER,
};
use keyrail_bus::Bus;
use keyrail_kube::{
    Key, Mirror, Quota,
    event::{Event, Recorder},
};
use keyrail_messages::secrets_store::NodeCoverage;
use keyrail_runtime::Server;
use keyrail_volume::ObjectName;
use kube::{Api, runtime::watcher::Config};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::Caches;

/// Older reports are ignored: it may be the bus that is down, and not the provider.
const REPORT_TTL: Duration = NodeCoverage::EVERY.saturating_mul(3);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Lets a burst of Pod changes be handled in one pass.
const DEBOUNCE: Duration = Duration::from_millis(100);
const SUPPLIER_QUOTA: Quota<Supplier> = Quota {
    mib_per_namespace: 2,
    weigh: Supplier::weight,
};

pub struct Coverage {
    caches: Arc<Caches>,
    nodes: Mirror<NodeFacts>,
    /// The drivers that each node's CSINode lists.
    drivers: Mirror<Vec<String>>,
    suppliers: Mirror<Supplier>,
    reports: Mutex<HashMap<String, (Instant, NodeCoverage)>>,
}

impl Coverage {
    pub fn start(server: &Server, caches: Arc<Caches>) -> Self {
        let client = || caches.client.clone();
        let all = Config::default;
        let nodes = Mirror::start("Nodes", Api::<NodeView>::all(client()), all(), |node| {
            Some((&node).into())
        });
        let drivers = Mirror::start("CSINodes", Api::<CSINode>::all(client()), all(), |node| {
            Some(
                node.spec
                    .drivers
                    .into_iter()
                    .map(|driver| driver.name)
                    .collect(),
            )
        });
        let suppliers = Mirror::with_quota(
            "DaemonSets",
            Api::<DaemonSet>::all(client()),
            all(),
            SUPPLIER_QUOTA,
            |set| Supplier::of(&set),
        );
        for loaded in [nodes.loaded(), drivers.loaded(), suppliers.loaded()] {
            server.readiness.require(loaded);
        }
        Self {
            caches,
            nodes,
            drivers,
            suppliers,
            reports: Mutex::default(),
        }
    }

    /// Collects the nodes' reports. Every replica does, so that a new Lease holder has them
    /// already.
    pub async fn listen(&self, bus: &Bus) {
        let Ok(mut reports) = bus.reports::<NodeCoverage>().await else {
            return;
        };
        let mut swept = Instant::now();
        while let Some(report) = reports.next().await {
            let mut latest = self.reports.lock();
            if swept.elapsed() > REPORT_TTL {
                latest.retain(|_, (since, _)| since.elapsed() < REPORT_TTL);
                swept = Instant::now();
            }
            latest.insert(report.node.to_string(), (Instant::now(), report));
        }
    }

    pub async fn warn(&self, recorder: &Recorder) {
        tokio::join!(self.warn_of_gaps(recorder), self.prefetch_classes());
    }

    async fn warn_of_gaps(&self, recorder: &Recorder) {
        tokio::join!(
            self.nodes.until_loaded(),
            self.drivers.until_loaded(),
            self.suppliers.until_loaded()
        );
        let mut changes = self.caches.pods.mirror.changes();
        loop {
            let pending = self.pending();
            let (nodes, suppliers) = (self.nodes.values(), self.suppliers.values());
            for (_, pod) in &pending {
                for warning in self.warnings(pod, &nodes, &suppliers) {
                    recorder.record(warning);
                }
            }
            let _ = timeout(POLL_INTERVAL, changes.any()).await;
            sleep(DEBOUNCE).await;
        }
    }

    fn pending(&self) -> Vec<(Key, Arc<PodFacts>)> {
        self.caches.pods.mirror.select(|_, pod| {
            !pod.is_deleting && pod.outside.as_ref().is_some_and(|it| it.is_pending)
        })
    }

    /// Loads the classes of pending Pods into the cache, where `warnings` looks for them.
    async fn prefetch_classes(&self) {
        let mut changes = self.caches.pods.mirror.changes();
        loop {
            let pending = self.pending();
            let wanted: HashSet<_> = pending
                .iter()
                .flat_map(|(_, pod)| class_names(pod).map(|name| (&pod.id.namespace, name)))
                .collect();
            // Errors are dropped, because the Pod's mount reports what is wrong with its class.
            join_all(
                wanted
                    .iter()
                    .map(|(namespace, name)| self.caches.classes.get(namespace, name).map(drop)),
            )
            .await;
            let _ = timeout(POLL_INTERVAL, changes.any()).await;
            sleep(DEBOUNCE).await;
        }
    }

    fn warnings(
        &self,
        pod: &PodFacts,
        nodes: &[Arc<NodeFacts>],
        suppliers: &[Arc<Supplier>],
    ) -> Vec<Event> {
        let Some(consumer) = &pod.outside else {
            return Vec::new();
        };
        let classes: Vec<_> = class_names(pod)
            .filter_map(|name| self.caches.classes.peek(&pod.id.namespace, name))
            .collect();
        let providers: BTreeSet<_> = classes
            .iter()
            .map(|class| class.provider.as_str())
            .collect();
        let providers = providers.into_iter().map(Need::Provider);
        let needs: Vec<_> = [Need::Driver(DRIVER)]
            .into_iter()
            .chain(providers)
            .collect();
        let possible = nodes.iter().filter(|node| match &consumer.placement {
            Some(placement) => placement.admits(node),
            None => pod
                .node
                .as_ref()
                .is_some_and(|own| own.as_str() == node.name),
        });
        let is_lacking = |node: &NodeFacts| needs.iter().any(|need| self.lacks(node, *need));
        let possible: Option<Vec<_>> = possible
            .map(|node| is_lacking(node).then_some(node))
            .collect();
        let Some(node) = possible.and_then(|nodes| nodes.into_iter().min_by_key(|node| &node.name))
        else {
            return Vec::new();
        };
        let lead = if pod.node.is_some() {
            ""
        } else {
            "no node that the Pod may run on can serve it; "
        };
        let warning = |need: &Need<'_>| {
            let cause = match need {
                Need::Driver(name) if self.reported(node, |report| report.drivers.contains(*name)) => {
                    "csi-node serves it, but the kubelet has not registered it: check csi-node's /readyz there"
                        .to_owned()
                }
                _ => explain(*need, node, suppliers.iter().map(Arc::as_ref)).to_string(),
            };
            let message = format!("{lead}node {} lacks {need}: {cause}", node.name);
            Event::warning(pod::reference(&pod.id), "NodeNotCovered", message)
        };
        needs
            .iter()
            .filter(|need| self.lacks(node, **need))
            .map(warning)
            .collect()
    }

    /// True only if the node is known to lack it. Without a recent report, a provider is assumed to
    /// be there.
    fn lacks(&self, node: &NodeFacts, need: Need<'_>) -> bool {
        match need {
            Need::Driver(name) => self
                .drivers
                .get(&Key::global(&node.name))
                .is_none_or(|all| all.iter().all(|it| it != name)),
            Need::Provider(name) => self.reported(node, |report| !report.providers.contains(name)),
        }
    }

    fn reported(&self, node: &NodeFacts, says: impl Fn(&NodeCoverage) -> bool) -> bool {
        self.reports
            .lock()
            .get(&node.name)
            .is_some_and(|(since, report)| since.elapsed() < REPORT_TTL && says(report))
    }
}

fn class_names(pod: &PodFacts) -> impl Iterator<Item = &ObjectName> {
    pod.outside
        .iter()
        .flat_map(|consumer| &consumer.volumes)
        .filter_map(|volume| volume.class.as_ref())
}
