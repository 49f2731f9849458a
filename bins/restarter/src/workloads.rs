//! Groups the cluster's Pods by the workload that they are replicas of.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use k8s_openapi::api::core::v1::Namespace;
use keyrail_kube::{Key, Mirror, Quota};
use keyrail_runtime::Server;
use kube::{Api, Client, core::PartialObjectMeta, runtime::watcher};

use crate::{
    owners::Owners,
    plan::Workload,
    pods::{self, Pod, PodView},
};

/// Room for about 30,000.
const QUOTA: Quota<Pod> = Quota {
    mib_per_namespace: 24,
    weigh: Pod::weight,
};

pub struct Workloads {
    pods: Mirror<Pod>,
    owners: Owners,
    /// The namespaces that opt out.
    exempt: Mirror<()>,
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
        let owners = Owners::watch(client);
        for loaded in owners
            .mirrors()
            .map(Mirror::loaded)
            .into_iter()
            .chain([pods.loaded(), exempt.loaded()])
        {
            server.readiness.require(loaded);
        }
        Self {
            pods,
            owners,
            exempt,
        }
    }

    /// Each workload that has a Pod with a restart time. There are none while a cache may be behind,
    /// since a Pod that is gone could then count as ready.
    pub fn with_restart_times(&self) -> HashMap<WorkloadId, Workload> {
        if !(is_current(&self.pods)
            && is_current(&self.exempt)
            && self.owners.mirrors().into_iter().all(is_current))
        {
            return HashMap::new();
        }
        let timed = self.pods.select(|_, pod| pod.restart_at.is_some());
        let namespaces: BTreeSet<_> = timed.into_iter().map(|(key, _)| key.namespace).collect();
        namespaces
            .iter()
            .filter(|namespace| self.exempt.get(&Key::global(namespace)).is_none())
            .flat_map(|namespace| {
                self.in_namespace(namespace)
                    .map(|(uid, it)| ((namespace.clone(), uid), it))
            })
            .collect()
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
            workload_of.insert(&owner.uid, &owner.workload);
        }
        for (_, pod) in self.pods.select_in(namespace, |_| true) {
            let uid = match workload_of.get(&pod.controller.uid) {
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
        workloads
            .into_iter()
            .filter(|(_, it)| it.pods.iter().any(|pod| pod.restart_at.is_some()))
    }
}

fn is_current<V: Send + Sync + 'static>(mirror: &Mirror<V>) -> bool {
    mirror.loaded().cause().is_none() && mirror.staleness().is_none()
}
