//! Deployments, Jobs and the other kinds that make Pods, seen through one type.

use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
        batch::v1::{CronJob, Job},
        core::v1::{
            PersistentVolumeClaim, PersistentVolumeClaimVolumeSource, Pod, PodTemplateSpec, Volume,
        },
    },
    apimachinery::pkg::apis::meta::v1::{LabelSelector, OwnerReference},
};
use keyrail_kube::CallError;
use kube::{
    ResourceExt,
    api::{ListParams, ObjectMeta},
    core::Selector,
};
use serde::{Deserialize, Serialize, de::IgnoredAny};

use crate::{
    cluster::{Cluster, Kind},
    target::Type,
};

pub const TYPES: [Type; 6] = [
    Type::Deployment,
    Type::StatefulSet,
    Type::DaemonSet,
    Type::ReplicaSet,
    Type::Job,
    Type::CronJob,
];

/// Kubernetes cuts a Deployment's name to about this length in the names of its ReplicaSets.
const LONGEST_STEM: usize = 240;

#[derive(Clone)]
pub struct Workload {
    pub kind: Type,
    pub metadata: ObjectMeta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct View {
    metadata: ObjectMeta,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    #[serde(alias = "parallelism")]
    replicas: Option<i32>,
    suspend: bool,
    selector: Option<LabelSelector>,
    template: PodTemplateSpec,
    volume_claim_templates: Vec<PersistentVolumeClaim>,
    job_template: Option<Box<JobTemplate>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct JobTemplate {
    spec: Spec,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    #[serde(alias = "currentNumberScheduled")]
    replicas: i32,
    desired_number_scheduled: i32,
    active: Option<Active>,
    conditions: Vec<Condition>,
}

/// A Job counts its Pods here, and a CronJob lists its Jobs.
#[derive(Clone, Deserialize)]
#[serde(untagged)]
enum Active {
    Pods(i32),
    Jobs(IgnoredAny),
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    message: String,
}

impl Workload {
    pub fn new(kind: Type, object: &impl Serialize) -> serde_json::Result<Self> {
        let view: View = serde_json::from_value(serde_json::to_value(object)?)?;
        Ok(Self {
            kind,
            metadata: view.metadata,
            spec: view.spec,
            status: view.status,
        })
    }

    /// Those of one of [`TYPES`], in `namespace` or in all. With a `name`, only that one.
    pub async fn read(
        cluster: &Cluster,
        kind: Type,
        namespace: Option<&str>,
        name: Option<&str>,
        params: &ListParams,
    ) -> Result<Vec<Self>, CallError> {
        let query = Query {
            cluster,
            kind,
            namespace,
            name,
            params,
        };
        match kind {
            Type::Deployment => query.read::<Deployment>().await,
            Type::StatefulSet => query.read::<StatefulSet>().await,
            Type::DaemonSet => query.read::<DaemonSet>().await,
            Type::ReplicaSet => query.read::<ReplicaSet>().await,
            Type::Job => query.read::<Job>().await,
            Type::CronJob => query.read::<CronJob>().await,
            _ => Ok(Vec::new()),
        }
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn is_owned_by(&self, owner: &Self) -> bool {
        controller(&self.metadata).is_some_and(|it| Some(&it.uid) == owner.metadata.uid.as_ref())
    }

    /// `None` for a CronJob, whose Jobs have the selectors.
    pub fn selector(&self) -> Option<Selector> {
        self.spec.selector.clone()?.try_into().ok()
    }

    /// Selectors may overlap, so the owner decides.
    pub fn owns(&self, pod: &Pod) -> bool {
        let Some(owner) = controller(&pod.metadata) else {
            return false;
        };
        if self.kind != Type::Deployment {
            return Some(&owner.uid) == self.metadata.uid.as_ref();
        }
        deployment_of(pod).is_some_and(|stem| {
            stem == self.name() || (stem.len() >= LONGEST_STEM && self.name().starts_with(stem))
        })
    }

    /// The message of a condition that is true.
    pub fn condition(&self, kind: &str) -> Option<&str> {
        let mut conditions = self.status.conditions.iter();
        let found = conditions.find(|it| it.r#type == kind && it.status == "True")?;
        Some(&found.message)
    }

    /// Why it is right for it to have no Pods.
    pub fn idleness(&self) -> Option<&'static str> {
        let has_ended = self.condition("Complete").or(self.condition("Failed"));
        match self.kind {
            _ if self.spec.suspend => Some("it is suspended"),
            Type::Job if has_ended.is_some() => Some("it has finished"),
            Type::CronJob => Some("it waits for its schedule"),
            Type::DaemonSet if self.status.desired_number_scheduled == 0 => Some("no node fits it"),
            _ if self.spec.replicas == Some(0) => Some("it is scaled to 0"),
            _ => None,
        }
    }

    /// Whether its controller may be trying to create something.
    pub fn is_short(&self) -> bool {
        let wanted = self.spec.replicas.unwrap_or(1);
        match (self.kind, &self.status.active) {
            (Type::CronJob, _) => !self.spec.suspend,
            _ if self.idleness().is_some() => false,
            (Type::DaemonSet, _) => self.status.replicas < self.status.desired_number_scheduled,
            (Type::Job, Some(Active::Pods(active))) => *active < wanted,
            _ => self.status.replicas < wanted,
        }
    }

    /// A Pod as its template would make it, with the workload's own name and UID.
    pub fn template_pod(&self) -> Pod {
        let spec = self
            .spec
            .job_template
            .as_ref()
            .map_or(&self.spec, |it| &it.spec);
        let mut pod_spec = spec.template.spec.clone().unwrap_or_default();
        // A StatefulSet's claims become volumes, which a listener scope may name.
        let claims = spec.volume_claim_templates.iter().map(|claim| Volume {
            name: claim.name_any(),
            persistent_volume_claim: Some(PersistentVolumeClaimVolumeSource::default()),
            ..Volume::default()
        });
        pod_spec.volumes.get_or_insert_default().extend(claims);
        let owner = OwnerReference {
            kind: self.kind.to_string(),
            name: self.name().to_owned(),
            controller: Some(true),
            ..OwnerReference::default()
        };
        Pod {
            metadata: ObjectMeta {
                namespace: self.metadata.namespace.clone(),
                name: self.metadata.name.clone(),
                uid: self.metadata.uid.clone(),
                owner_references: Some(vec![owner]),
                ..ObjectMeta::default()
            },
            spec: Some(pod_spec),
            status: None,
        }
    }
}

pub fn controller(metadata: &ObjectMeta) -> Option<&OwnerReference> {
    let mut owners = metadata.owner_references.iter().flatten();
    owners.find(|owner| owner.controller == Some(true))
}

/// A Deployment names its ReplicaSets after itself and the hash that it labels their Pods with.
pub fn deployment_of(pod: &Pod) -> Option<&str> {
    let owner = controller(&pod.metadata).filter(|owner| owner.kind == "ReplicaSet")?;
    let hash = pod.labels().get("pod-template-hash")?;
    owner.name.strip_suffix(hash)?.strip_suffix('-')
}

struct Query<'a> {
    cluster: &'a Cluster,
    kind: Type,
    namespace: Option<&'a str>,
    name: Option<&'a str>,
    params: &'a ListParams,
}

impl Query<'_> {
    async fn read<K>(&self) -> Result<Vec<Workload>, CallError>
    where
        K: Kind<Scope = NamespaceResourceScope> + Serialize,
    {
        let api = self.cluster.within_or_all::<K>(self.namespace);
        let view = |object: K| Workload::new(self.kind, &object).ok();
        match self.name {
            Some(name) => Ok(Vec::from_iter(
                self.cluster.get(api, name).await?.and_then(view),
            )),
            None => self.cluster.scan(api, self.params, view).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::object;

    #[test]
    fn a_workload_is_short_only_while_it_wants_more_than_it_has() {
        let done = json!({"conditions": [{"type": "Complete", "status": "True"}]});
        let nodes = |have| json!({"desiredNumberScheduled": 2, "currentNumberScheduled": have});
        for (kind, spec, status, is_short) in [
            (
                Type::StatefulSet,
                json!({"replicas": 2}),
                json!({"replicas": 1}),
                true,
            ),
            (
                Type::StatefulSet,
                json!({"replicas": 2}),
                json!({"replicas": 2}),
                false,
            ),
            (Type::StatefulSet, json!({"replicas": 0}), json!({}), false),
            (Type::DaemonSet, json!({}), nodes(1), true),
            (Type::DaemonSet, json!({}), nodes(2), false),
            (Type::Job, json!({"parallelism": 1}), json!({}), true),
            (
                Type::Job,
                json!({"parallelism": 1}),
                json!({"active": 1}),
                false,
            ),
            (Type::Job, json!({"parallelism": 1}), done, false),
            (
                Type::CronJob,
                json!({}),
                json!({"active": [{"name": "a"}]}),
                true,
            ),
            (Type::CronJob, json!({"suspend": true}), json!({}), false),
        ] {
            let object = json!({"spec": spec, "status": status});
            assert_eq!(
                Workload::new(kind, &object).unwrap().is_short(),
                is_short,
                "{kind} {object}"
            );
        }
    }

    #[test]
    fn a_deployment_does_not_own_the_pods_of_one_whose_name_begins_alike() {
        let web = Workload::new(Type::Deployment, &json!({"metadata": {"name": "web"}})).unwrap();
        for (set, is_owned) in [
            ("web-5d9c", true),
            ("web-canary-5d9c", false),
            ("web-1", false),
        ] {
            let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": set, "uid": "1", "controller": true});
            let pod = object(
                json!({"metadata": {"labels": {"pod-template-hash": "5d9c"}, "ownerReferences": [owner]}}),
            );
            assert_eq!(web.owns(&pod), is_owned, "{set}");
        }
    }
}
