//! Held Pods, and the writes to them.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use keyrail_api::{
    gate::{HELD_LABEL, POD_CONDITION, SCHEDULING_GATE, references::References},
    pod_certificate,
};
use keyrail_fair::weight;
use keyrail_kube::{CallError, Mirror, Quota, call};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::subject::{ObjectId, Subject};

/// The field selector for unscheduled Pods. Held Pods are found among these by their scheduling
/// gate, so that one whose label was removed is still released.
pub const UNSCHEDULED: &str = "spec.nodeName=";
pub const UNREADABLE: &str =
    "cluster-gate cannot read this Pod spec, and has not checked it: upgrade cluster-gate";
/// Room for about 4,000 held Pods. Further ones are looked at as those are released or deleted.
const QUOTA: Quota<HeldPod> = Quota {
    mib_per_namespace: 96,
    weigh: |pod| weight::of_json(&pod.subject.object) + weigh(&pod.references),
};
const RELEASE_ATTEMPTS: usize = 4;

pub fn references(spec: &Value) -> Option<References> {
    let mut references = References::of(&PodSpec::deserialize(spec).ok()?);
    // Only rolls read these.
    references.inputs = Vec::new();
    references.mistakes.extend(pod_certificate::mistakes(spec));
    Some(references)
}

pub fn weigh(
    References {
        needs,
        providers,
        mistakes,
        ..
    }: &References,
) -> usize {
    weight::of_json(needs) + weight::of_strings(providers.iter().chain(mistakes))
}

pub struct HeldPod {
    pub subject: Subject,
    /// What its own spec refers to, apart from what policies require.
    pub references: References,
    pub resource_version: String,
    /// The message of the gate's condition on this Pod, if that condition is `False`.
    pub condition_message: Option<String>,
}

impl HeldPod {
    pub fn of(mut pod: Pod) -> Option<Self> {
        let spec = pod
            .spec
            .as_ref()
            .filter(|_| pod.metadata.deletion_timestamp.is_none())?;
        spec.scheduling_gates
            .as_ref()?
            .iter()
            .find(|gate| gate.name == SCHEDULING_GATE)?;
        let references = References::of(spec);
        let mut conditions = pod
            .status
            .take()
            .and_then(|status| status.conditions)
            .into_iter()
            .flatten();
        Some(Self {
            references,
            resource_version: pod.resource_version()?,
            condition_message: conditions
                .find(|it| it.type_ == POD_CONDITION && it.status == "False")
                .and_then(|it| it.message),
            subject: Subject::new("v1", "Pod", &pod.namespace()?, json!(pod)),
        })
    }

    pub fn watch(client: &Client) -> Mirror<Self> {
        let unscheduled = watcher::Config::default().fields(UNSCHEDULED);
        Mirror::with_quota(
            "held Pods",
            Api::all(client.clone()),
            unscheduled,
            QUOTA,
            Self::of,
        )
    }
}

/// The Pod condition that says why it is held. The write has a resourceVersion precondition, so
/// that it cannot land after the release.
#[derive(Debug, Hash)]
pub struct HeldCondition {
    pub pod: ObjectId,
    pub resource_version: String,
    pub reason: &'static str,
    pub message: String,
    pub is_first: bool,
}

impl HeldCondition {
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
    pod: &ObjectId,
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

/// Each write has a resourceVersion precondition, because a patch that races with a deletion can
/// delete the next Pod of the same name.
async fn release_once(
    pods: &Api<Pod>,
    pod: &ObjectId,
    reason: &str,
    message: &str,
) -> Result<(), CallError> {
    let current = call(pods.get_metadata(&pod.name)).await?.metadata;
    let is_live = current.uid == pod.uid && current.deletion_timestamp.is_none();
    let Some(version) = current.resource_version.filter(|_| is_live) else {
        return Ok(());
    };
    // Set the condition first. Once the gate is gone, nothing would retry a failed write.
    let updated = set_condition(
        pods,
        &pod.name,
        &version,
        condition("True", reason, message),
    )
    .await?;
    let patch = Patch::Strategic(json!({
        "metadata": {"resourceVersion": updated.resource_version(), "labels": {HELD_LABEL: null}},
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
