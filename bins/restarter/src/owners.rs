//! How many Pods each of Kubernetes' own controllers wants, and how it replaces them.

use std::{borrow::Cow, marker::PhantomData, sync::Arc};

use jiff::SignedDuration;
use k8s_openapi::{
    api::apps::v1::{DaemonSet, Deployment, DeploymentStrategy, ReplicaSet, StatefulSet},
    apimachinery::pkg::util::intstr::IntOrString,
};
use keyrail_fair::weight;
use keyrail_kube::{Key, Mirror, Quota};
use kube::{Api, Client, Resource, api::ObjectMeta, runtime::watcher};
use serde::Deserialize;

use crate::{
    plan::Strategy,
    pods::{self, Controller},
};

/// Room for about 20,000 of each kind.
const QUOTA: Quota<Owner> = Quota {
    mib_per_namespace: 8,
    weigh: |owner| size_of::<Owner>() + weight::of_strings([&owner.uid, &owner.workload]),
};

pub struct Owner {
    pub uid: String,
    /// The UID of the Deployment above a ReplicaSet, or else its own.
    pub workload: String,
    /// Zero for a Deployment, whose ReplicaSets say that.
    pub replicas: usize,
    pub min_ready: SignedDuration,
    pub strategy: Strategy,
}

pub struct Owners {
    deployments: Mirror<Owner>,
    replica_sets: Mirror<Owner>,
    stateful_sets: Mirror<Owner>,
    daemon_sets: Mirror<Owner>,
}

impl Owners {
    pub fn watch(client: &Client) -> Self {
        Self {
            deployments: watch::<Deployment>("Deployments", client),
            replica_sets: watch::<ReplicaSet>("ReplicaSets", client),
            stateful_sets: watch::<StatefulSet>("StatefulSets", client),
            daemon_sets: watch::<DaemonSet>("DaemonSets", client),
        }
    }

    pub fn mirrors(&self) -> [&Mirror<Owner>; 4] {
        [
            &self.deployments,
            &self.replica_sets,
            &self.stateful_sets,
            &self.daemon_sets,
        ]
    }

    /// Whether it is of a kind that is watched here.
    pub fn knows(controller: &Controller) -> bool {
        controller.api_version == "apps/v1"
            && ["ReplicaSet", "StatefulSet", "DaemonSet"].contains(&&*controller.kind)
    }

    pub fn in_namespace(&self, namespace: &str) -> impl Iterator<Item = (Key, Arc<Owner>)> {
        self.mirrors()
            .into_iter()
            .flat_map(move |mirror| mirror.select_in(namespace, |_| true))
    }
}

fn watch<K: Resource<DynamicType = ()> + Send + 'static>(
    name: &str,
    client: &Client,
) -> Mirror<Owner> {
    let api = Api::<View<K>>::all(client.clone());
    Mirror::with_quota(name, api, watcher::Config::default(), QUOTA, View::owner)
}

/// The fields that are read of any of those kinds, without the Pod template.
#[derive(Deserialize)]
#[serde(bound = "")]
struct View<K> {
    metadata: ObjectMeta,
    spec: Spec,
    #[serde(default)]
    status: Status,
    #[serde(skip)]
    _kind: PhantomData<K>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    replicas: Option<usize>,
    min_ready_seconds: i32,
    strategy: DeploymentStrategy,
    pod_management_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    desired_number_scheduled: usize,
    observed_generation: Option<i64>,
    replicas: usize,
    updated_replicas: usize,
}

impl<K: Resource<DynamicType = ()>> View<K> {
    /// `None` for one that would start no Pod.
    fn owner(self) -> Option<Owner> {
        let replicas = self
            .spec
            .replicas
            .unwrap_or(self.status.desired_number_scheduled);
        let above = pods::controller(&self.metadata).filter(|_| K::kind(&()) == "ReplicaSet");
        let (strategy, uid) = (self.strategy(), self.metadata.uid?);
        (replicas > 0 && self.metadata.deletion_timestamp.is_none()).then(|| Owner {
            workload: above.map_or_else(|| uid.clone(), |it| it.uid),
            uid,
            replicas: if K::kind(&()) == "Deployment" {
                0
            } else {
                replicas
            },
            min_ready: SignedDuration::from_secs(self.spec.min_ready_seconds.into()),
            strategy,
        })
    }

    fn strategy(&self) -> Strategy {
        let Self { spec, status, .. } = self;
        let rolling = spec.strategy.rolling_update.as_ref();
        // A share is rounded up.
        let surges = match rolling.and_then(|it| it.max_surge.as_ref()) {
            Some(IntOrString::Int(count)) => *count > 0,
            Some(IntOrString::String(share)) => !share.trim_start_matches(['0', '%']).is_empty(),
            None => false,
        };
        let is_settled = status.observed_generation == self.metadata.generation
            && status.updated_replicas == status.replicas;
        match (surges, is_settled) {
            (true, true) => Strategy::Surge,
            (true, false) => Strategy::SurgeLater,
            _ if spec.pod_management_policy == "OrderedReady" => Strategy::Ordered,
            _ => Strategy::Plain,
        }
    }
}

impl<K: Resource<DynamicType = ()>> Resource for View<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn kind((): &()) -> Cow<'_, str> {
        K::kind(&())
    }

    fn group((): &()) -> Cow<'_, str> {
        K::group(&())
    }

    fn version((): &()) -> Cow<'_, str> {
        K::version(&())
    }

    fn plural((): &()) -> Cow<'_, str> {
        K::plural(&())
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_settled_deployment_whose_rollout_would_surge_does_so() {
        let rolling = |surge| json!({"strategy": {"rollingUpdate": {"maxSurge": surge}}});
        for (spec, observed, updated, expected) in [
            (rolling(json!("25%")), 2, 1, Strategy::Surge),
            (rolling(json!(1)), 2, 1, Strategy::Surge),
            (rolling(json!(1)), 1, 1, Strategy::SurgeLater),
            (rolling(json!(1)), 2, 0, Strategy::SurgeLater),
            (rolling(json!(0)), 2, 1, Strategy::Plain),
            (rolling(json!("0%")), 2, 1, Strategy::Plain),
            (
                json!({"strategy": {"type": "Recreate"}}),
                2,
                1,
                Strategy::Plain,
            ),
            (
                json!({"podManagementPolicy": "Parallel"}),
                2,
                1,
                Strategy::Plain,
            ),
            (
                json!({"podManagementPolicy": "OrderedReady"}),
                2,
                1,
                Strategy::Ordered,
            ),
        ] {
            let status =
                json!({"observedGeneration": observed, "replicas": 1, "updatedReplicas": updated});
            let object = json!({"metadata": {"generation": 2}, "spec": spec, "status": status});
            let view: View<Deployment> = serde_json::from_value(object).unwrap();
            assert_eq!(view.strategy(), expected, "{spec} {status}");
        }
    }
}
