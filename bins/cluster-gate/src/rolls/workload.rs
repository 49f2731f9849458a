//! The Deployments, StatefulSets and DaemonSets that have Reloader's annotations.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

use aws_lc_rs::digest::{SHA256, digest};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment, StatefulSet},
        core::v1::{ObjectReference, PodTemplateSpec},
    },
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use keyrail_api::gate::{Kind, Need, references::References};
use keyrail_fair::weight;
use keyrail_kube::{Changes, Mirror, Quota};
use kube::{
    Api, Client, Resource,
    core::{ApiResource, Object},
    runtime::watcher,
};
use serde::Deserialize;
use serde_json::json;

use super::{
    record::{RECORD, Record},
    wishes::{Wishes, settings},
};

/// On the template. Its change is the roll.
pub const ROLLED_AT: &str = "keyrail.dev/rolled-at";
/// A roll that is stuck gives its turn up after this long, which is a Deployment's usual deadline.
const LONGEST_TURN: SignedDuration = SignedDuration::from_mins(10);
/// For each kind. Room for about 5,000.
const QUOTA: Quota<Workload> = Quota {
    mib_per_namespace: 16,
    weigh: |it| it.weight,
};

pub type WorkloadObject = Object<Spec, Status>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    template: PodTemplateSpec,
    selector: LabelSelector,
    replicas: Option<i64>,
    paused: bool,
    update_strategy: Strategy,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Strategy {
    r#type: String,
}

/// A DaemonSet has other words for the counts.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    observed_generation: i64,
    #[serde(alias = "desiredNumberScheduled")]
    replicas: i64,
    #[serde(alias = "updatedNumberScheduled")]
    updated_replicas: i64,
    #[serde(alias = "numberAvailable")]
    available_replicas: i64,
}

pub struct Workload {
    pub resource: &'static ApiResource,
    pub reference: ObjectReference,
    pub version: String,
    pub wishes: Result<Wishes, String>,
    /// What its containers read.
    pub inputs: Vec<Need>,
    /// The Secrets and ConfigMaps that no new Pod starts without.
    pub needs: Vec<Need>,
    /// A digest of its settings and its template, without our annotation.
    pub shape: Vec<u8>,
    pub record: Option<Record>,
    pub selector: LabelSelector,
    /// Its controller replaces no Pod by itself.
    pub is_manual: bool,
    /// When we last rolled it, if its controller has yet to finish.
    unfinished_since: Option<Timestamp>,
    weight: usize,
}

impl Workload {
    pub fn read(resource: &'static ApiResource, object: WorkloadObject) -> Option<Self> {
        let reference = ObjectReference {
            resource_version: None,
            ..object.object_ref(resource)
        };
        let Object {
            metadata,
            mut spec,
            status,
            ..
        } = object;
        let of_pods = spec
            .template
            .metadata
            .get_or_insert_default()
            .annotations
            .get_or_insert_default();
        let rolled_at = of_pods.remove(ROLLED_AT).and_then(|it| it.parse().ok());
        let settings = settings(metadata.annotations.as_ref());
        let wishes = Wishes::parse(&settings, of_pods);
        if wishes.as_ref().is_ok_and(Wishes::is_off) || metadata.deletion_timestamp.is_some() {
            return None;
        }
        let References {
            inputs, mut needs, ..
        } = References::of(spec.template.spec.as_ref()?);
        needs.retain(|it| matches!(it.kind, Kind::Secret | Kind::ConfigMap));
        let record = metadata.annotations.as_ref().and_then(|it| it.get(RECORD));
        let status = status.unwrap_or_default();
        let wanted = spec.replicas.unwrap_or(status.replicas);
        let is_finished = Some(status.observed_generation) >= metadata.generation
            && status.updated_replicas >= wanted.max(status.replicas)
            && status.available_replicas >= wanted;
        let is_manual = spec.paused || spec.update_strategy.r#type == "OnDelete";
        Some(Self {
            resource,
            reference,
            version: metadata.resource_version.unwrap_or_default(),
            weight: weight::of_json(&(&inputs, &needs, &spec.selector))
                + record.map_or(0, |it| 4 * it.len())
                + wishes.as_ref().map_or(0, Wishes::weight),
            shape: digest(
                &SHA256,
                json!([settings, spec.template]).to_string().as_bytes(),
            )
            .as_ref()
            .to_vec(),
            record: record.and_then(|it| serde_json::from_str(it).ok()),
            unfinished_since: rolled_at.filter(|_| !is_finished && !is_manual),
            selector: spec.selector,
            wishes,
            inputs,
            needs,
            is_manual,
        })
    }

    pub fn namespace(&self) -> &str {
        self.reference.namespace.as_deref().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.reference.name.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.reference.uid.as_deref().unwrap_or_default()
    }

    pub fn is_rolling(&self, now: Timestamp) -> bool {
        self.unfinished_since
            .is_some_and(|it| now.duration_since(it).abs() < LONGEST_TURN)
    }
}

pub static KINDS: LazyLock<[ApiResource; 3]> = LazyLock::new(|| {
    [
        ApiResource::erase::<Deployment>(&()),
        ApiResource::erase::<StatefulSet>(&()),
        ApiResource::erase::<DaemonSet>(&()),
    ]
});

pub struct Workloads([Mirror<Workload>; 3]);

impl Workloads {
    pub fn watch(client: &Client) -> Self {
        Self(KINDS.each_ref().map(|resource| {
            let (api, all) = (
                Api::all_with(client.clone(), resource),
                watcher::Config::default(),
            );
            Mirror::with_quota(&resource.plural, api, all, QUOTA, |it| {
                Workload::read(resource, it)
            })
        }))
    }

    pub fn changes(&self) -> impl Iterator<Item = Changes> {
        self.0.iter().map(Mirror::changes)
    }

    pub fn is_current(&self) -> bool {
        self.0.iter().all(|it| it.staleness().is_none())
    }

    pub fn by_namespace(&self) -> BTreeMap<String, Vec<Arc<Workload>>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for (key, workload) in self.0.iter().flat_map(Mirror::entries) {
            all.entry(key.namespace).or_default().push(workload);
        }
        all
    }
}
