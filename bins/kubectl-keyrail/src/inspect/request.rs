//! Asks a node's driver through an annotation on the Pod, which takes rights in its namespace alone.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use keyrail_api::summary::{REPORT_REQUESTED, VolumeReport};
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
    volumes::Daemon,
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub async fn by_annotation(
    cluster: &Cluster,
    daemon: Daemon,
    pod: &Pod,
) -> Result<Vec<VolumeReport>> {
    let Daemon {
        name: driver,
        annotation,
    } = daemon;
    let (name, namespace) = (pod.name_any(), pod.namespace().unwrap_or_default());
    ensure!(
        pod.metadata.deletion_timestamp.is_none(),
        "Pod {name} is being deleted"
    );
    let pods = cluster.within::<Pod>(&namespace);
    match set(cluster, &pods, pod, annotation, Some(REPORT_REQUESTED)).await {
        Err(error) if is_forbidden(&error) => bail!(
            "cannot ask {driver}, which takes the role `edit` in namespace {namespace}: {error}"
        ),
        asked => asked?,
    }
    let answer = answer(cluster, daemon, &pods, pod).await;
    if let Err(error) = set(cluster, &pods, pod, annotation, None).await {
        output::warn(format_args!(
            "Pod {name} may keep the annotation {annotation}: {error}"
        ));
    }
    serde_json::from_str(&answer?).with_context(|| {
        format!("something other than {driver} has set {annotation} on Pod {name}")
    })
}

async fn answer(cluster: &Cluster, daemon: Daemon, pods: &Api<Pod>, pod: &Pod) -> Result<String> {
    let Daemon {
        name: driver,
        annotation,
    } = daemon;
    let (name, asked) = (pod.name_any(), Instant::now());
    while asked.elapsed() < cluster.time_limit {
        sleep(POLL_INTERVAL).await;
        let current = cluster.call(pods.get_metadata(&name)).await?;
        ensure!(
            current.uid() == pod.uid() && current.metadata.deletion_timestamp.is_none(),
            "Pod {name} was deleted meanwhile"
        );
        match current.annotations().get(annotation) {
            Some(value) if value == REPORT_REQUESTED => {}
            Some(answer) => return Ok(answer.clone()),
            // Someone who asked at the same time has taken the answer.
            None => set(cluster, pods, pod, annotation, Some(REPORT_REQUESTED)).await?,
        }
    }
    bail!(
        "{driver} did not answer for Pod {name} within --request-timeout. It is down, or older than this plugin: try `kubectl keyrail explain {name}`"
    )
}

async fn set(
    cluster: &Cluster,
    pods: &Api<Pod>,
    pod: &Pod,
    annotation: &str,
    value: Option<&str>,
) -> Result<(), CallError> {
    // The tests are those of `keyrail_kube::annotate`, which has the reason for them.
    let test = |field: &str, value| json!({"op": "test", "path": format!("/metadata/{field}"), "value": value});
    let current = cluster.call(pods.get_metadata(&pod.name_any())).await?;
    let mut steps = vec![
        test("uid", json!(pod.uid())),
        test("deletionTimestamp", json!(null)),
    ];
    let path = format!("/metadata/annotations/{}", annotation.replace('/', "~1"));
    match value {
        Some(value) if current.metadata.annotations.is_none() => steps.extend([
            test("annotations", json!(null)),
            json!({"op": "add", "path": "/metadata/annotations", "value": {annotation: value}}),
        ]),
        Some(value) => steps.push(json!({"op": "add", "path": path, "value": value})),
        None if !current.annotations().contains_key(annotation) => return Ok(()),
        None => steps.push(json!({"op": "remove", "path": path})),
    }
    let patch = serde_json::from_value(steps.into()).map_err(|_| CallError::Unreadable)?;
    let (name, params) = (pod.name_any(), PatchParams::default());
    cluster
        .call(pods.patch_metadata(&name, &params, &Patch::Json::<()>(patch)))
        .await
        .map(drop)
}
