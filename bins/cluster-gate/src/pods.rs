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
pub const UNREADABLE: &str =
    "cluster-gate cannot read this Pod spec, and has not checked it: upgrade cluster-gate";
const RELEASE_ATTEMPTS: usize = 4;

pub fn references(spec: &Value) -> Option<References> {
    PodSpec::deserialize(spec)
        .ok()
        .map(|spec| References::of(&spec))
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
        let spec = pod
            .spec
            .as_ref()
            .filter(|_| pod.metadata.deletion_timestamp.is_none())?;
        spec.scheduling_gates
            .as_ref()?
            .iter()
            .find(|gate| gate.name == SCHEDULING_GATE)?;
        let own = References::of(spec);
        let mut conditions = pod
            .status
            .take()
            .and_then(|status| status.conditions)
            .into_iter()
            .flatten();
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
        Mirror::start(
            "held Pods",
            Api::all(client.clone()),
            watcher::Config::default().fields(UNSCHEDULED),
            Self::of,
        )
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
        let pods = Api::namespaced(client.clone(), &self.pod.namespace);
        set_condition(&pods, &self.pod.name, &self.resource_version, condition)
            .await
            .map(drop)
    }
}

/// Removes our scheduling gate, and no other.
pub async fn release(
    client: &Client,
    pod: &About,
    reason: &str,
    message: &str,
) -> Result<(), CallError> {
    let pods = Api::namespaced(client.clone(), &pod.namespace);
    for _ in 1..RELEASE_ATTEMPTS {
        match release_once(&pods, pod, reason, message).await {
            Err(error) if error.is_conflict() => {}
            outcome => return outcome,
        }
    }
    release_once(&pods, pod, reason, message).await
}

/// Each write names a version, because a patch that meets a deletion can delete the Pod's successor.
async fn release_once(
    pods: &Api<Pod>,
    pod: &About,
    reason: &str,
    message: &str,
) -> Result<(), CallError> {
    let now = call(pods.get_metadata(&pod.name)).await?.metadata;
    let is_live = now.uid == pod.uid && now.deletion_timestamp.is_none();
    let Some(version) = now.resource_version.filter(|_| is_live) else {
        return Ok(());
    };
    // The condition comes first, because after the gate nobody would retry it.
    let told = set_condition(
        pods,
        &pod.name,
        &version,
        condition("True", reason, message),
    )
    .await?;
    let patch = Patch::Strategic(json!({
        "metadata": {"resourceVersion": told.resource_version(), "labels": {HELD_LABEL: null}},
        "spec": {"schedulingGates": [{"$patch": "delete", "name": SCHEDULING_GATE}]},
    }));
    call(pods.patch_metadata(&pod.name, &PatchParams::default(), &patch))
        .await
        .map(drop)
}

fn condition(status: &str, reason: &str, message: &str) -> Value {
    let now = format!("{:.0}", Timestamp::now());
    json!({"type": POD_CONDITION, "status": status, "reason": reason, "message": message, "lastTransitionTime": now})
}

async fn set_condition(
    pods: &Api<Pod>,
    name: &str,
    version: &str,
    condition: Value,
) -> Result<Pod, CallError> {
    let patch =
        json!({"metadata": {"resourceVersion": version}, "status": {"conditions": [condition]}});
    call(pods.patch_status(name, &PatchParams::default(), &Patch::Strategic(patch))).await
}
