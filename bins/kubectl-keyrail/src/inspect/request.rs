//! Asks csi-node through an annotation on the Pod, which takes rights in its namespace alone.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use keyrail_api::summary::{REPORT_ANNOTATION, REPORT_REQUESTED, VolumeReport};
use keyrail_kube::CallError;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    cluster::{Cluster, is_forbidden},
    output,
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub async fn by_annotation(cluster: &Cluster, pod: &Pod) -> Result<Vec<VolumeReport>> {
    let (name, namespace) = (pod.name_any(), pod.namespace().unwrap_or_default());
    ensure!(
        pod.metadata.deletion_timestamp.is_none(),
        "Pod {name} is being deleted"
    );
    let pods = cluster.within::<Pod>(&namespace);
    match set(cluster, &pods, pod, Some(REPORT_REQUESTED)).await {
        Err(error) if is_forbidden(&error) => bail!(
            "cannot ask csi-node, which takes the role `edit` in namespace {namespace}: {error}"
        ),
        asked => asked?,
    }
    let answer = answer(cluster, &pods, pod).await;
    if let Err(error) = set(cluster, &pods, pod, None).await {
        output::warn(format_args!(
            "Pod {name} may keep the annotation {REPORT_ANNOTATION}: {error}"
        ));
    }
    serde_json::from_str(&answer?).with_context(|| {
        format!("something other than csi-node has set {REPORT_ANNOTATION} on Pod {name}")
    })
}

async fn answer(cluster: &Cluster, pods: &Api<Pod>, pod: &Pod) -> Result<String> {
    let (name, asked) = (pod.name_any(), Instant::now());
    while asked.elapsed() < cluster.time_limit {
        sleep(POLL_INTERVAL).await;
        let current = cluster.call(pods.get_metadata(&name)).await?;
        ensure!(
            current.uid() == pod.uid() && current.metadata.deletion_timestamp.is_none(),
            "Pod {name} was deleted meanwhile"
        );
        match current.annotations().get(REPORT_ANNOTATION) {
            Some(value) if value == REPORT_REQUESTED => {}
            Some(answer) => return Ok(answer.clone()),
            // Someone who asked at the same time has taken the answer.
            None => set(cluster, pods, pod, Some(REPORT_REQUESTED)).await?,
        }
    }
    bail!(
        "csi-node did not answer for Pod {name} within --request-timeout. It is down, or older than this plugin: try `kubectl keyrail explain {name}`"
    )
}

async fn set(
    cluster: &Cluster,
    pods: &Api<Pod>,
    pod: &Pod,
    value: Option<&str>,
) -> Result<(), CallError> {
    // The tests are those of `keyrail_kube::annotate`, which has the reason for them.
    let test = |field: &str, value| json!({"op": "test", "path": format!("/metadata/{field}"), "value": value});
    let current = cluster.call(pods.get_metadata(&pod.name_any())).await?;
    let mut steps = vec![
        test("uid", json!(pod.uid())),
        test("deletionTimestamp", json!(null)),
    ];
    let path = format!(
        "/metadata/annotations/{}",
        REPORT_ANNOTATION.replace('/', "~1")
    );
    match value {
        Some(value) if current.metadata.annotations.is_none() => steps.extend([
            test("annotations", json!(null)),
            json!({"op": "add", "path": "/metadata/annotations", "value": {REPORT_ANNOTATION: value}}),
        ]),
        Some(value) => steps.push(json!({"op": "add", "path": path, "value": value})),
        None if !current.annotations().contains_key(REPORT_ANNOTATION) => return Ok(()),
        None => steps.push(json!({"op": "remove", "path": path})),
    }
    let patch = serde_json::from_value(steps.into()).map_err(|_| CallError::Unreadable)?;
    let (name, params) = (pod.name_any(), PatchParams::default());
    cluster
        .call(pods.patch_metadata(&name, &params, &Patch::Json::<()>(patch)))
        .await
        .map(drop)
}
