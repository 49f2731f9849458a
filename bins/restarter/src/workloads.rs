//! Groups the cluster's Pods by the workload that they are replicas of.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use k8s_openapi::api::core::v1::Namespace;
use keyrail_api::{coverage::NodeFacts, node::NodeView};
use keyrail_kube::{Key, Mirror, Quota};
use keyrail_runtime::Server;
use kube::{Api, Client, core::PartialObjectMeta, runtime::watcher};

use crate::{
    owners::Owners,
    plan::Workload,
    pods::{self, Pod, PodView, State},
};

/// Room for about 30,000.
const QUOTA: Quota<Pod> = Quota {
    mib_per_namespace: 24,
    weigh: Pod::weight,
};

/// The taints of a node that runs no Pod.
const DEAD: [&str; 2] = [
    "node.kubernetes.io/unreachable",
    "node.kubernetes.io/not-ready",
];

pub struct Workloads {
    pods: Mirror<Pod>,
    owners: Owners,
    /// The namespaces that opt out.
    exempt: Mirror<()>,
    /// The nodes that have taints.
    tainted: Mirror<NodeFacts>,
    /// Keyrail's own namespace.
    system: String,
}

/// A workload's namespace, and its UID.
pub type WorkloadId = (String, String);

impl Workloads {
    pub fn watch(server: &Server, client: &Client) -> Self {
        let all = watcher::Config::default;
        let pods = Mirror::with_quota(
            "Pods",
            Api::<PodView>::all(client.clone()),
            all(),
            QUOTA,
            Pod::of,
        );
        let exempt = |namespace: PartialObjectMeta<Namespace>| {
            pods::opts_out(&namespace.metadata).then_some(())
        };
        let exempt = Mirror::start("Namespaces", Api::all(client.clone()), all(), exempt);
        let taints = |node: NodeView| {
            let (name, taints) = (String::new(), node.taints().to_vec());
            let labels = Default::default();
            (!taints.is_empty()).then_some(NodeFacts {
                name,
                labels,
                taints,
            })
        };
        let tainted = Mirror::start("Nodes", Api::all(client.clone()), all(), taints);
        let owners = Owners::watch(client);
        for loaded in owners.mirrors().map(Mirror::loaded).into_iter().chain([
            pods.loaded(),
            exempt.loaded(),
            tainted.loaded(),
        ]) {
            server.readiness.require(loaded);
        }
        Self {
            pods,
            owners,
            exempt,
            tainted,
            system: server.namespace.clone(),
        }
    }

    /// Each workload that has a Pod to see to. There are none while a cache may be behind,
    /// since a Pod that is gone could then count as ready.
    pub fn needing_attention(&self) -> HashMap<WorkloadId, Workload> {
        if !(is_current(&self.pods)
            && is_current(&self.exempt)
            && is_current(&self.tainted)
            && self.owners.mirrors().into_iter().all(is_current))
        {
            return HashMap::new();
        }
        let timed = self.pods.select(|_, pod| pod.needs_attention());
        let namespaces: BTreeSet<_> = timed.into_iter().map(|(key, _)| key.namespace).collect();
        // An issuer is ready only while it is on the bus.
        let is_serving = |pod: &Pod| pod.is_issuer && matches!(pod.state, State::Ready { .. });
        let lacks_issuer = self.pods.select_in(&self.system, is_serving).is_empty();
        let mut all = HashMap::new();
        for namespace in namespaces {
            let is_exempt = self.exempt.get(&Key::global(&namespace)).is_some();
            // What has been begun is finished.
            let counts = |pod: &Arc<Pod>| {
                pod.needs_attention() && (!is_exempt || pod.released_from.is_some())
            };
            for (uid, mut workload) in self.in_namespace(&namespace) {
                if workload.pods.iter().any(counts) {
                    workload.lacks_issuer = lacks_issuer;
                    self.note_taints(&mut workload);
                    all.insert((namespace.clone(), uid), workload);
                }
            }
        }
        all
    }

    fn note_taints(&self, workload: &mut Workload) {
        for pod in &workload.pods {
            let Some((node, placement)) = pod.pinned.as_deref() else {
                continue;
            };
            let Some(node) = self.tainted.get(&Key::global(node)) else {
                continue;
            };
            if let Some(taint) = placement.untolerated(&node).next() {
                workload
                    .shut_out
                    .insert(pod.id.name.clone(), taint.key.clone());
            }
            if node.taints.iter().any(|it| DEAD.contains(&&*it.key)) {
                workload.on_dead_nodes.insert(pod.id.name.clone());
            }
        }
    }

    fn in_namespace(&self, namespace: &str) -> impl Iterator<Item = (String, Workload)> + use<> {
        let owners: Vec<_> = self
            .owners
            .in_namespace(namespace)
            .map(|(_, owner)| owner)
            .collect();
        let mut workloads = HashMap::<String, Workload>::new();
        let mut workload_of = HashMap::new();
        for owner in &owners {
            let workload = workloads.entry(owner.workload.clone()).or_default();
            workload.replicas += owner.replicas;
            workload.min_ready = workload.min_ready.max(owner.min_ready);
            workload.strategy = workload.strategy.max(owner.strategy);
            workload_of.insert(&owner.uid, &owner.workload);
        }
        for (_, pod) in self.pods.select_in(namespace, |_| true) {
            let deployment = pod.released_from.as_ref();
            let uid = match deployment.or(workload_of.get(&pod.controller.uid).copied()) {
                Some(workload) => workload,
                // Its controller is gone or scaled to nothing, so the Pod is about to go for good.
                None if Owners::knows(&pod.controller) => continue,
                None => &pod.controller.uid,
            };
            workloads
                .entry(uid.clone())
                .or_default()
                .pods
                .push(Arc::clone(&pod));
        }
        workloads.into_iter()
    }
}

fn is_current<V: Send + Sync + 'static>(mirror: &Mirror<V>) -> bool {
    mirror.loaded().cause().is_none() && mirror.staleness().is_none()
}
