//! Why a namespace, or a Pod, does not finish being deleted.

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Namespace, PersistentVolumeClaim, Pod};
use keyrail_api::socket;
use keyrail_volume::{DRIVER, ObjectName};
use kube::{
    ResourceExt,
    api::{ListParams, ObjectMeta},
};

use super::{Path, node};
use crate::{
    cluster::{Cluster, node_of},
    output::{Finding, State},
    volumes::facts_with_sockets,
};

const MAX_PODS: u32 = 50;
const TIME_TO_FINALIZE: SignedDuration = SignedDuration::from_secs(10);

/// The timestamp is the end of the grace period, not its start.
pub fn deleted_at(metadata: &ObjectMeta) -> Option<Timestamp> {
    let grace = SignedDuration::from_secs(metadata.deletion_grace_period_seconds.unwrap_or(0));
    metadata
        .deletion_timestamp
        .as_ref()?
        .0
        .checked_sub(grace)
        .ok()
}

pub(super) async fn path(cluster: &Cluster, name: &ObjectName) -> Result<Path> {
    let namespace = cluster
        .get(cluster.all::<Namespace>(), name.as_str())
        .await?
        .with_context(|| format!("there is no namespace {name}"))?;
    let Some(since) = deleted_at(&namespace.metadata) else {
        return Ok(Path::new(
            "it".to_owned(),
            None,
            vec![Finding::new(
                "deletion",
                State::Ok,
                "it is not being deleted",
            )],
        ));
    };
    let mut steps = Vec::new();
    for left in cluster
        .list(
            cluster.within::<Pod>(name.as_str()),
            ListParams::default().limit(MAX_PODS),
        )
        .await?
    {
        steps.push(pod(cluster, &left).await);
    }
    let claims = cluster
        .list(
            cluster.within::<PersistentVolumeClaim>(name.as_str()),
            ListParams::default().limit(MAX_PODS),
        )
        .await?;
    let has_pods = !steps.is_empty();
    steps.extend(claims.iter().map(|claim| {
        match claim
            .finalizers()
            .iter()
            .find(|it| *it != "kubernetes.io/pvc-protection")
        {
            Some(finalizer) if !has_pods && is_overdue(&claim.metadata, Timestamp::now()) => {
                finalized("pvc", &claim.metadata, finalizer)
            }
            _ => Finding::new(
                format_args!("pvc/{}", claim.name_any()),
                State::Waiting,
                "a claim goes after the Pod that uses it",
            ),
        }
    }));
    for condition in namespace
        .status
        .and_then(|status| status.conditions)
        .unwrap_or_default()
    {
        let message = condition.message.unwrap_or_default();
        match condition.type_.as_str() {
            _ if condition.status != "True" => {}
            "NamespaceDeletionDiscoveryFailure" => steps.push(Finding::stuck(
                "discovery",
                message,
                "kubectl get apiservices | grep False",
            )),
            "NamespaceDeletionContentFailure" if steps.is_empty() => {
                steps.push(Finding::stuck("content", message, "kubectl keyrail doctor"))
            }
            _ => steps.push(Finding::new("content", State::Waiting, message)),
        }
    }
    steps.push(Finding::new(
        "namespace",
        State::Waiting,
        "the namespace goes once it is empty",
    ));
    Ok(Path::new("its deletion".to_owned(), Some(since), steps))
}

pub async fn pod(cluster: &Cluster, pod: &Pod) -> Finding {
    if let Some(finding) = judge_metadata(pod, Timestamp::now()) {
        return finding;
    }
    let subject = format!("pod/{}", pod.name_any());
    let driver = match node_of(pod).filter(|_| !has_stopped(pod)) {
        Some(_) => stuck_driver(cluster, pod).await,
        None => None,
    };
    match driver {
        Some(fault) => Finding {
            subject,
            detail: format!(
                "nothing can stop it or unmount its volumes, because {}",
                fault.detail
            ),
            ..fault
        },
        None => Finding::new(
            subject,
            State::Waiting,
            "the Pod is deleted, and its kubelet is stopping it",
        ),
    }
}

async fn stuck_driver(cluster: &Cluster, pod: &Pod) -> Option<Finding> {
    let has_socket = facts_with_sockets(pod).is_some_and(|it| !it.sockets.is_empty());
    for driver in [DRIVER]
        .into_iter()
        .chain(has_socket.then_some(socket::DRIVER))
    {
        let step = node::step(cluster, pod, driver).await;
        if step.state == State::Stuck {
            return Some(step);
        }
    }
    None
}

/// Why a deleted Pod is still there, if its grace period or a finalizer explains it.
fn judge_metadata(pod: &Pod, now: Timestamp) -> Option<Finding> {
    let grace_ends = pod.metadata.deletion_timestamp.as_ref()?.0;
    if grace_ends > now {
        let detail = format!("the Pod is deleted, and its grace period ends at {grace_ends:.0}");
        return Some(Finding::new(
            format_args!("pod/{}", pod.name_any()),
            State::Waiting,
            detail,
        ));
    }
    let finalizer = pod
        .finalizers()
        .first()
        .filter(|_| has_stopped(pod) && is_overdue(&pod.metadata, now))?;
    Some(finalized("pod", &pod.metadata, finalizer))
}

/// The kubelet sets the grace period to zero once the containers have stopped.
fn has_stopped(pod: &Pod) -> bool {
    pod.metadata.deletion_grace_period_seconds == Some(0)
}

fn is_overdue(metadata: &ObjectMeta, now: Timestamp) -> bool {
    metadata
        .deletion_timestamp
        .as_ref()
        .is_some_and(|time| time.0.duration_until(now) > TIME_TO_FINALIZE)
}

fn finalized(kind: &str, metadata: &ObjectMeta, finalizer: &str) -> Finding {
    let (namespace, name) = (
        metadata.namespace.as_deref().unwrap_or_default(),
        metadata.name.as_deref().unwrap_or_default(),
    );
    let cause = format!(
        "the controller of {finalizer} has not let go of it. Remove the finalizer only if that controller is gone for good"
    );
    let patch =
        serde_json::json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [finalizer]}});
    Finding::stuck(
        format_args!("{kind}/{name}"),
        cause,
        format_args!("kubectl -n {namespace} patch {kind} {name} -p '{patch}'"),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{NOW, at, object};

    fn deleted(grace_ends: i64, grace: i64) -> Pod {
        object(json!({"metadata": {
            "namespace": "shop",
            "name": "web",
            "finalizers": ["example.com/hold"],
            "deletionTimestamp": at(grace_ends),
            "deletionGracePeriodSeconds": grace,
        }}))
    }

    #[test]
    fn a_finalizer_is_blamed_only_once_the_pod_has_stopped_and_had_time_to_go() {
        for (grace_ends, grace, state) in [
            (20, 30, Some(State::Waiting)),
            (-60, 30, None),
            (-5, 0, None),
            (-60, 0, Some(State::Stuck)),
        ] {
            let finding = judge_metadata(&deleted(grace_ends, grace), NOW);
            assert_eq!(finding.map(|it| it.state), state, "{grace_ends} {grace}");
        }
    }

    #[test]
    fn a_deletion_dates_from_the_start_of_its_grace_period() {
        assert_eq!(deleted_at(&deleted(20, 30).metadata), Some(at(-10)));
    }
}
