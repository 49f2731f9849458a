//! What the restarter keeps of a Pod.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::core::v1::{self as core, PodCondition, Toleration},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use keyrail_api::{
    coverage::Placement,
    pod::{Holds, RESTART_ANNOTATION, RESTART_SWITCH},
};
use keyrail_fair::weight;
use keyrail_volume::PodId;
use kube::{Resource, ResourceExt, api::ObjectMeta};
use serde::Deserialize;

use crate::surge::{RELEASED_AT, RELEASED_FROM};

/// These controllers start no successor, or their Pods have work to finish.
const NOT_REPLACED_BY: [&str; 3] = ["Job", "Node", "Pod"];

#[derive(Clone, Deserialize, Resource)]
#[resource(inherit = core::Pod)]
pub struct PodView {
    metadata: ObjectMeta,
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    restart_policy: String,
    termination_grace_period_seconds: i64,
    node_name: String,
    tolerations: Vec<Toleration>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    conditions: Vec<PodCondition>,
}

/// A Pod that its controller would replace.
#[derive(Clone, Debug)]
pub struct Pod {
    pub id: PodId,
    pub controller: Controller,
    pub created_at: Timestamp,
    /// The earliest of its restart times. `None` if it has none, or opts out.
    pub restart_at: Option<Timestamp>,
    /// It has a restart time from before its creation, which only its template can have given it.
    pub has_inherited_time: bool,
    pub state: State,
    pub grace_period: SignedDuration,
    /// Set if it needs the issuer to start.
    pub holds: Option<Holds>,
    /// Set while it is taken from its ReplicaSet: the UID of its Deployment.
    pub released_from: Option<String>,
    /// When it was last taken, also if it has been given back since.
    pub released_at: Option<Timestamp>,
    /// For a DaemonSet's: its node, and the taints that it would be put there in spite of.
    pub pinned: Option<Box<(String, Placement)>>,
    /// It has the label of Keyrail's issuer.
    pub is_issuer: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Controller {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
    /// Among the object's owners.
    pub position: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Unready {
        since: Timestamp,
    },
    Ready {
        since: Timestamp,
    },
    /// It should be gone by `deadline`.
    Terminating {
        deadline: Timestamp,
    },
}

impl Pod {
    pub fn of(view: PodView) -> Option<Self> {
        let (released_from, former) = view.released().unzip();
        let controller = controller(&view.metadata)
            .filter(|it| !NOT_REPLACED_BY.contains(&it.kind.as_str()))
            .or(former)?;
        if view.spec.restart_policy != "Always"
            || ["Succeeded", "Failed"].contains(&view.status.phase.as_str())
        {
            return None;
        }
        let restart_times = view
            .annotations()
            .iter()
            .filter(|(key, _)| key.starts_with(RESTART_ANNOTATION));
        let created_at = view.creation_timestamp()?.0;
        // Its successor would have such a time too, and go as soon as it came.
        let (inherited, own): (Vec<_>, Vec<_>) = restart_times
            .filter(|_| !opts_out(&view.metadata))
            .filter_map(|(_, time)| time.trim().parse::<Timestamp>().ok())
            .partition(|time| *time < created_at);
        let pinned = (controller.kind == "DaemonSet").then(|| {
            let placement = Placement::new(Default::default(), None, view.spec.tolerations.clone());
            Box::new((view.spec.node_name.clone(), placement))
        });
        let name = view.labels().get("app.kubernetes.io/name");
        Some(Self {
            id: PodId {
                namespace: view.namespace()?.try_into().ok()?,
                name: view.name_any().try_into().ok()?,
                uid: view.uid()?.try_into().ok()?,
            },
            controller,
            created_at,
            restart_at: own.into_iter().min(),
            has_inherited_time: !inherited.is_empty(),
            holds: Holds::of(view.annotations()).map(bounded),
            released_from,
            released_at: (view.annotations().get(RELEASED_AT)).and_then(|it| it.parse().ok()),
            pinned,
            is_issuer: name.is_some_and(|it| it == "issuer"),
            state: view.state(),
            grace_period: SignedDuration::from_secs(view.spec.termination_grace_period_seconds),
        })
    }

    pub fn weight(&self) -> usize {
        let Controller {
            api_version,
            kind,
            name,
            uid,
            ..
        } = &self.controller;
        let obstacle = self.holds.iter().flat_map(|it| &it.obstacle);
        size_of::<Self>()
            + weight::of_strings([api_version, kind, name, uid, self.id.name.as_str()])
            + weight::of_strings(obstacle.chain(&self.released_from))
            + self
                .pinned
                .as_ref()
                .map_or(0, |it| it.0.len() + it.1.weight())
    }

    /// Whether it has a restart time, or anything else that the restarter must see to.
    pub fn needs_attention(&self) -> bool {
        self.restart_at.is_some() || self.has_inherited_time || self.released_from.is_some()
    }

    pub fn valid_until(&self) -> Option<Timestamp> {
        self.holds.as_ref()?.valid_until
    }
}

/// Without what the restarter has no use for. A tenant chooses its size.
fn bounded(holds: Holds) -> Holds {
    let is_word = |it: &String| it.len() <= 64 && it.chars().all(char::is_alphanumeric);
    Holds {
        obstacle: holds.obstacle.filter(is_word),
        dropped: Default::default(),
        ..holds
    }
}

impl PodView {
    /// The UID of its Deployment, and its ReplicaSet.
    fn released(&self) -> Option<(String, Controller)> {
        let deployment = self.labels().get(RELEASED_FROM)?;
        let replica_set = owner(&self.metadata, |it| it.kind == "ReplicaSet")?;
        (controller(&self.metadata).is_none()).then(|| (deployment.clone(), replica_set))
    }

    fn state(&self) -> State {
        if let Some(deadline) = &self.metadata.deletion_timestamp {
            return State::Terminating {
                deadline: deadline.0,
            };
        }
        let ready = self.status.conditions.iter().find(|it| it.type_ == "Ready");
        let changed = ready.and_then(|it| it.last_transition_time.clone());
        let since = changed
            .or(self.creation_timestamp())
            .map(|time| time.0)
            .unwrap_or_default();
        match ready.is_some_and(|it| it.status == "True") {
            true => State::Ready { since },
            false => State::Unready { since },
        }
    }
}

pub fn controller(object: &ObjectMeta) -> Option<Controller> {
    owner(object, |it| it.controller == Some(true))
}

fn owner(object: &ObjectMeta, fits: impl Fn(&OwnerReference) -> bool) -> Option<Controller> {
    let mut owners = object.owner_references.iter().flatten().enumerate();
    let (position, owner) = owners.find(|(_, it)| fits(it))?;
    Some(Controller {
        api_version: owner.api_version.clone(),
        kind: owner.kind.clone(),
        name: owner.name.clone(),
        uid: owner.uid.clone(),
        position,
    })
}

/// For a Pod or a namespace.
pub fn opts_out(object: &ObjectMeta) -> bool {
    let values = [&object.labels, &object.annotations].into_iter().flatten();
    let is_off = |value: &String| {
        ["false", "no", "off", "0", "disabled", "never"]
            .contains(&&*value.trim().to_ascii_lowercase())
    };
    values
        .filter_map(|values| values.get(RESTART_SWITCH))
        .any(is_off)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The restart time of a ReplicaSet's Pod, after `change`. `None` if the Pod is not kept.
    fn restart_second(change: impl FnOnce(&mut Value)) -> Option<Option<i64>> {
        let mut pod = json!({
            "metadata": {
                "namespace": "ns", "name": "web", "uid": "u", "creationTimestamp": "1970-01-01T00:00:00Z",
                "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "o", "controller": true}],
                "annotations": {
                    format!("{RESTART_ANNOTATION}a"): "1970-01-01T00:01:00.000000000+00:00",
                    format!("{RESTART_ANNOTATION}b"): "1970-01-01T01:00:30+01:00",
                    format!("{RESTART_ANNOTATION}c"): "soon",
                },
            },
            "spec": {"restartPolicy": "Always"},
        });
        change(&mut pod);
        let pod = Pod::of(serde_json::from_value(pod).unwrap())?;
        Some(pod.restart_at.map(Timestamp::as_second))
    }

    #[test]
    fn the_earliest_time_that_can_be_read_counts() {
        assert_eq!(restart_second(|_| {}), Some(Some(30)));
    }

    #[test]
    fn a_time_from_before_the_pod_hides_no_later_one() {
        for (created, expected) in [
            ("00:00:30", Some(30)),
            ("00:00:31", Some(60)),
            ("00:01:01", None),
        ] {
            let time = format!("1970-01-01T{created}Z");
            let born = |pod: &mut Value| pod["metadata"]["creationTimestamp"] = time.into();
            assert_eq!(restart_second(born), Some(expected));
        }
    }

    #[test]
    fn a_pod_that_opts_out_still_counts_as_a_replica() {
        for (place, value) in [
            ("labels", "false"),
            ("annotations", " False"),
            ("labels", "off"),
        ] {
            let opt_out = |pod: &mut Value| pod["metadata"][place][RESTART_SWITCH] = value.into();
            assert_eq!(restart_second(opt_out), Some(None));
        }
    }

    #[test]
    fn a_pod_that_nothing_would_replace_is_not_kept() {
        for (pointer, value) in [
            ("/metadata/ownerReferences", json!([])),
            ("/metadata/ownerReferences/0/controller", json!(false)),
            ("/metadata/ownerReferences/0/kind", json!("Job")),
            ("/metadata/ownerReferences/0/kind", json!("Node")),
            ("/spec/restartPolicy", json!("OnFailure")),
        ] {
            assert_eq!(
                restart_second(|pod| *pod.pointer_mut(pointer).unwrap() = value),
                None,
                "{pointer}"
            );
        }
    }
}
