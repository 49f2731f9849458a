//! Held Pods, and the writes to them.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use keyrail_api::gate::{HELD_LABEL, POD_CONDITION, SCHEDULING_GATE, references::References};
use keyrail_kube::{CallError, Mirror, call};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::subject::{About, Subject};

/// Held Pods are found by their scheduling gate among these, so that losing the label strands none.
pub const UNSCHEDULED: &str = "spec.nodeName=";
pub const UNREADABLE: &str = "cluster-gate cannot read this Pod spec, and has not checked it: upgrade cluster-gate";

pub fn references(spec: &Value) -> Option<References> {
    PodSpec::deserialize(spec).ok().map(|spec| References::of(&spec))
}

pub struct Held {
    pub subject: Subject,
    pub own: References,
    pub resource_version: String,
    /// The message of its condition, if that is false.
    pub explanation: Option<String>,
}

impl Held {
    pub fn of(mut pod: Pod) -> Option<Self> {
        let spec = pod.spec.as_ref().filter(|_| pod.metadata.deletion_timestamp.is_none())?;
        spec.scheduling_gates.as_ref()?.iter().find(|gate| gate.name == SCHEDULING_GATE)?;
        let own = References::of(spec);
        let mut conditions = pod.status.take().and_then(|status| status.conditions).into_iter().flatten();
        Some(Self {
            own,
            resource_version: pod.resource_version()?,
            explanation: conditions
                .find(|it| it.type_ == POD_CONDITION && it.status == "False")
                .and_then(|it| it.message),
            subject: Subject::new("v1", "Pod", &pod.namespace()?, json!(pod)),
        })
    }

    pub fn watch(client: &Client) -> Mirror<Self> {
        Mirror::start("held Pods", Api::all(client.clone()), watcher::Config::default().fields(UNSCHEDULED), Self::of)
    }
}

/// Says on a Pod why it is held. It names a version of the Pod, so that it cannot land after the release.
#[derive(Debug, Hash)]
pub struct Explanation {
    pub pod: About,
    pub resource_version: String,
    pub reason: &'static str,
    pub message: String,
    pub is_first: bool,
}

impl Explanation {
    pub async fn write(&self, client: &Client) -> Result<(), CallError> {
        let mut condition = condition("False", self.reason, &self.message);
        if let Some(fields) = condition.as_object_mut().filter(|_| !self.is_first) {
            fields.remove("lastTransitionTime");
        }
        set_condition(client, &self.pod, json!({"resourceVersion": self.resource_version}), condition).await
    }
}

/// Removes our scheduling gate, and no other. The condition comes first, because after the gate nobody would retry it.
pub async fn release(client: &Client, pod: &About, reason: &str, message: &str) -> Result<(), CallError> {
    set_condition(client, pod, json!({"uid": pod.uid}), condition("True", reason, message)).await?;
    let patch = Patch::Strategic(json!({
        "metadata": {"uid": pod.uid, "labels": {HELD_LABEL: null}},
        "spec": {"schedulingGates": [{"$patch": "delete", "name": SCHEDULING_GATE}]},
    }));
    let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
    call(pods.patch_metadata(&pod.name, &PatchParams::default(), &patch)).await.map(drop)
}

fn condition(status: &str, reason: &str, message: &str) -> Value {
    let now = format!("{:.0}", Timestamp::now());
    json!({"type": POD_CONDITION, "status": status, "reason": reason, "message": message, "lastTransitionTime": now})
}

async fn set_condition(client: &Client, pod: &About, precondition: Value, condition: Value) -> Result<(), CallError> {
    let patch = Patch::Strategic(json!({"metadata": precondition, "status": {"conditions": [condition]}}));
    let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
    call(pods.patch_status(&pod.name, &PatchParams::default(), &patch)).await.map(drop)
}
