//! Warns a Pod that has landed, or can only land, where its driver or provider is lacking.
//!
//! It only warns. A Pod that was held back would not make an autoscaler add the node that it needs.

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::{apps::v1::DaemonSet, storage::v1::CSINode};
use keyrail_api::{
    coverage::{Need, NodeFacts, Supplier, explain},
    node::NodeView,
    pod::{self, PodFacts},
    store::DRIVER,
};
use keyrail_bus::{Bus, store::NodeCoverage};
use keyrail_kube::{Key, Mirror, event::Reporter, work_off};
use keyrail_runtime::Server;
use keyrail_volume::PodId;
use kube::{Api, runtime::watcher::Config};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::Knowledge;

/// An older report says nothing: the bus may be what is down.
const REPORT_LASTS: Duration = NodeCoverage::EVERY.saturating_mul(3);
/// Events expire, so a gap that lasts is said again.
const SAY_AGAIN_AFTER: Duration = Duration::from_secs(20 * 60);
/// A burst of Pods is looked at once.
const SETTLE: Duration = Duration::from_millis(100);

pub struct Coverage {
    known: Arc<Knowledge>,
    pub nodes: Mirror<NodeFacts>,
    /// Those in each node's CSINode.
    pub drivers: Mirror<Vec<String>>,
    suppliers: Mirror<Supplier>,
    reports: Mutex<HashMap<String, (Instant, NodeCoverage)>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Warning {
    pod: PodId,
    message: String,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "warn Pod {}", self.pod)
    }
}

impl Coverage {
    pub fn start(server: &Server, known: Arc<Knowledge>) -> Self {
        let (client, all) = (|| known.client.clone(), Config::default);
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
        let suppliers = Mirror::start(
            "DaemonSets",
            Api::<DaemonSet>::all(client()),
            all(),
            |set| Supplier::of(&set),
        );
        for loaded in [nodes.loaded(), drivers.loaded(), suppliers.loaded()] {
            server.readiness.require(loaded);
        }
        Self {
            known,
            nodes,
            drivers,
            suppliers,
            reports: Mutex::default(),
        }
    }

    /// Every replica listens, so that a new Lease holder knows the nodes already.
    pub async fn listen(&self, bus: &Bus) {
        let Ok(mut reports) = bus.reports::<NodeCoverage>().await else {
            return;
        };
        let mut swept = Instant::now();
        while let Some(report) = reports.next().await {
            let mut known = self.reports.lock();
            if swept.elapsed() > REPORT_LASTS {
                known.retain(|_, (since, _)| since.elapsed() < REPORT_LASTS);
                swept = Instant::now();
            }
            known.insert(report.node.to_string(), (Instant::now(), report));
        }
    }

    pub async fn warn(&self) {
        tokio::join!(
            self.nodes.until_loaded(),
            self.drivers.until_loaded(),
            self.suppliers.until_loaded()
        );
        let reporter = Reporter {
            client: self.known.client.clone(),
            component: "keyrail-store-sync",
            node: None,
        };
        let told = Mutex::new(HashMap::<Warning, Instant>::new());
        let due = || {
            let mut told = told.lock();
            told.retain(|_, since| since.elapsed() < SAY_AGAIN_AFTER);
            let pending = self.known.pods.select(|_, pod| {
                !pod.is_deleting && pod.outside.as_ref().is_some_and(|it| it.is_pending)
            });
            let (nodes, suppliers) = (self.nodes.values(), self.suppliers.values());
            let warnings = pending
                .iter()
                .flat_map(|(_, pod)| self.warnings(pod, &nodes, &suppliers));
            warnings
                .filter(|warning| !told.contains_key(warning))
                .collect()
        };
        let tell = async |warning: &Warning| {
            let written = reporter
                .warn(
                    &pod::reference(&warning.pod),
                    "NodeNotCovered",
                    &warning.message,
                )
                .await;
            written.map(|()| told.lock().extend([(warning.clone(), Instant::now())]))
        };
        let mut changes = self.known.pods.changes();
        let changed = async || {
            changes.any().await;
            sleep(SETTLE).await;
        };
        work_off(due, changed, tell).await;
    }

    fn warnings(
        &self,
        pod: &PodFacts,
        nodes: &[Arc<NodeFacts>],
        suppliers: &[Arc<Supplier>],
    ) -> Vec<Warning> {
        let Some(consumer) = &pod.outside else {
            return Vec::new();
        };
        let classes = consumer
            .volumes
            .iter()
            .filter_map(|it| self.known.class(&pod.id.namespace, it.class.as_ref()?).ok());
        let classes: Vec<_> = classes.collect();
        let providers = classes
            .iter()
            .map(|class| Need::Provider(class.provider.as_str()));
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
            Warning {
                pod: pod.id.clone(),
                message: format!("{lead}node {} lacks {need}: {cause}", node.name),
            }
        };
        needs
            .iter()
            .filter(|need| self.lacks(node, **need))
            .map(warning)
            .collect()
    }

    /// Only what is known to be missing.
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
            .is_some_and(|(since, report)| since.elapsed() < REPORT_LASTS && says(report))
    }
}
