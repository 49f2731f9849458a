//! How many Pods each of Kubernetes' own controllers wants.

use std::{borrow::Cow, marker::PhantomData, sync::Arc};

use jiff::SignedDuration;
use k8s_openapi::api::apps::v1::{DaemonSet, ReplicaSet, StatefulSet};
use keyrail_fair::weight;
use keyrail_kube::{Key, Mirror, Quota};
use kube::{Api, Client, Resource, api::ObjectMeta, runtime::watcher};
use serde::Deserialize;

use crate::pods::{self, Controller};

/// Room for about 20,000 of each kind.
const QUOTA: Quota<Owner> = Quota {
    mib_per_namespace: 8,
    weigh: |owner| size_of::<Owner>() + weight::of_strings([&owner.uid, &owner.workload]),
};

pub struct Owner {
    pub uid: String,
    /// The UID of the Deployment above a ReplicaSet, or else its own.
    pub workload: String,
    pub replicas: usize,
    pub min_ready: SignedDuration,
}

pub struct Owners {
    replica_sets: Mirror<Owner>,
    stateful_sets: Mirror<Owner>,
    daemon_sets: Mirror<Owner>,
}

impl Owners {
    pub fn watch(client: &Client) -> Self {
        Self {
            replica_sets: watch::<ReplicaSet>("ReplicaSets", client),
            stateful_sets: watch::<StatefulSet>("StatefulSets", client),
            daemon_sets: watch::<DaemonSet>("DaemonSets", client),
        }
    }

    pub fn mirrors(&self) -> [&Mirror<Owner>; 3] {
        [&self.replica_sets, &self.stateful_sets, &self.daemon_sets]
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

/// The fields that all three kinds have, without the Pod template.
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
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    desired_number_scheduled: usize,
}

impl<K: Resource<DynamicType = ()>> View<K> {
    /// `None` for one that would start no Pod.
    fn owner(self) -> Option<Owner> {
        let replicas = self
            .spec
            .replicas
            .unwrap_or(self.status.desired_number_scheduled);
        let above = pods::controller(&self.metadata).filter(|_| K::kind(&()) == "ReplicaSet");
        let uid = self.metadata.uid?;
        (replicas > 0 && self.metadata.deletion_timestamp.is_none()).then(|| Owner {
            workload: above.map_or_else(|| uid.clone(), |it| it.uid),
            uid,
            replicas,
            min_ready: SignedDuration::from_secs(self.spec.min_ready_seconds.into()),
        })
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
