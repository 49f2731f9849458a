//! Annotations on a Pod that may be deleted at any moment.
//!
//! With no grace period, the API server marks a Pod and then removes it. A patch that falls between
//! the two removes the Pod too, by name alone, and so can delete a successor. A UID in the patch
//! does not prevent that. A `resourceVersion` would, but the kubelet changes a starting Pod so
//! often that many writes would be repeated.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

use crate::{CallError, call};

/// A Pod as a cache shows it.
pub struct Seen<'a> {
    /// The Pod's name.
    pub name: &'a str,
    /// Its UID, which tells it from a successor of the same name.
    pub uid: &'a str,
    /// Whether it has an annotations map. If not, the patch must create one.
    pub has_annotations: bool,
}

/// Sets annotations on exactly this Pod, and removes those whose value is empty. It fails if the Pod is being deleted, or is no longer as
/// it was seen.
pub async fn annotate(
    pods: &Api<Pod>,
    pod: Seen<'_>,
    annotations: &BTreeMap<String, String>,
) -> Result<(), CallError> {
    let patch =
        serde_json::from_value(steps(&pod, annotations)).map_err(|_| CallError::Unreadable)?;
    match call(pods.patch_metadata(pod.name, &PatchParams::default(), &Patch::Json::<()>(patch)))
        .await
    {
        Err(error) if !error.is_not_found() => Err(error),
        _ => Ok(()),
    }
}

fn steps(pod: &Seen<'_>, annotations: &BTreeMap<String, String>) -> Value {
    let step = |op, path: &str, value| json!({"op": op, "path": format!("/metadata/{path}"), "value": value});
    // The API server takes a test for null to mean "absent".
    let mut steps = vec![
        step("test", "uid", json!(pod.uid)),
        step("test", "deletionTimestamp", Value::Null),
    ];
    if !pod.has_annotations {
        steps.extend([
            step("test", "annotations", Value::Null),
            step("add", "annotations", json!({})),
        ]);
    }
    let path = |key: &str| format!("annotations/{}", key.replace('~', "~0").replace('/', "~1"));
    steps.extend(annotations.iter().map(|(key, value)| match value.as_str() {
        "" => json!({"op": "remove", "path": format!("/metadata/{}", path(key))}),
        value => step("add", &path(key), json!(value)),
    }));
    steps.into()
}
