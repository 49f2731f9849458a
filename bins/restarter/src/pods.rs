//! What the restarter keeps of a Pod.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{self as core, PodCondition};
use keyrail_api::pod::{RESTART_ANNOTATION, RESTART_SWITCH};
use keyrail_fair::weight;
use keyrail_volume::PodId;
use kube::{Resource, ResourceExt, api::ObjectMeta};
use serde::Deserialize;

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
    pub state: State,
    pub grace_period: SignedDuration,
}

#[derive(Clone, Debug)]
pub struct Controller {
    pub api_version: String,
    pub kind: String,
    pub uid: String,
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
        let controller =
            controller(&view.metadata).filter(|it| !NOT_REPLACED_BY.contains(&it.kind.as_str()))?;
        if view.spec.restart_policy != "Always"
            || ["Succeeded", "Failed"].contains(&view.status.phase.as_str())
        {
            return None;
        }
        let restart_times = view
            .annotations()
            .iter()
            .filter(|(key, _)| key.starts_with(RESTART_ANNOTATION));
        let restart_at = restart_times
            .filter_map(|(_, time)| time.trim().parse().ok())
            .min();
        Some(Self {
            id: PodId {
                namespace: view.namespace()?.try_into().ok()?,
                name: view.name_any().try_into().ok()?,
                uid: view.uid()?.try_into().ok()?,
            },
            controller,
            created_at: view.creation_timestamp()?.0,
            restart_at: restart_at.filter(|_| !opts_out(&view.metadata)),
            state: view.state(),
            grace_period: SignedDuration::from_secs(view.spec.termination_grace_period_seconds),
        })
    }

    pub fn weight(&self) -> usize {
        let Controller {
            api_version,
            kind,
            uid,
        } = &self.controller;
        size_of::<Self>() + weight::of_strings([api_version, kind, uid, self.id.name.as_str()])
    }
}

impl PodView {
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
    let owner = object
        .owner_references
        .iter()
        .flatten()
        .find(|it| it.controller == Some(true))?
        .clone();
    Some(Controller {
        api_version: owner.api_version,
        kind: owner.kind,
        uid: owner.uid,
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
