//! Whether the claim of an ephemeral volume exists, is the Pod's own, and is bound.

use jiff::SignedDuration;
use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaim, Pod},
    storage::v1::StorageClass,
};
use keyrail_api::pod::{PodFacts, PodVolume};
use keyrail_volume::DRIVER;
use kube::ResourceExt;

use super::{
    pod::Case,
    steps::{Checked, down, edit},
};
use crate::{
    cluster::is_forbidden,
    events::{Events, Reported},
    output::{Finding, State},
};

/// Far longer than a provisioner takes to bind a claim, or to say why it cannot.
const TIME_TO_BIND: SignedDuration = SignedDuration::from_secs(60);
/// Kubernetes copies the provisioner of a claim's StorageClass here.
const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";

pub async fn step(case: &Case<'_>, facts: &PodFacts, volume: &PodVolume) -> Checked {
    let (cluster, pod) = (case.cluster, case.pod);
    let Some(name) = facts.claims.get(&volume.name) else {
        return Ok(Finding::new(
            "claim",
            State::Ok,
            "an inline volume has none",
        ));
    };
    let namespace = facts.id.namespace.as_str();
    let Some(claim) = cluster
        .get(cluster.within::<PersistentVolumeClaim>(namespace), name)
        .await?
    else {
        let cause = format!("Kubernetes has not made the claim {name}: a quota may forbid it");
        return Ok(Finding::stuck(
            "claim",
            cause,
            format_args!("kubectl -n {namespace} describe resourcequota"),
        ));
    };
    if let Some(finding) = judge_owner(pod, &claim) {
        return Ok(finding);
    }
    let events = Events::of(cluster, namespace).await.unwrap_or_default();
    let events = events.about("PersistentVolumeClaim", &claim.metadata);
    let provisioner = match cluster
        .get(cluster.all::<StorageClass>(), storage_class(&claim))
        .await
    {
        Err(error) if is_forbidden(&error) => provisioner_from_outside(&claim, &events),
        class => class?.map(|class| class.provisioner),
    };
    let finding = judge_binding(pod, &claim, provisioner.as_deref());
    if finding.state != State::Waiting {
        return Ok(finding);
    }
    if let Some(event) = events.iter().find(|it| it.is_keyrails() && it.is_warning) {
        let fix = format!("kubectl -n {namespace} describe pvc {}", claim.name_any());
        return Ok(Finding::stuck("claim", &event.message, fix));
    }
    match down(cluster, "claim", "provisioner").await {
        Err(error) if is_forbidden(&error) => {
            let is_overdue = claim
                .creation_timestamp()
                .is_some_and(|it| case.events.now.duration_since(it.0) > TIME_TO_BIND);
            if is_overdue && case.events.obstacle(volume.name.as_str()).is_none() {
                let cause = "no provisioner runs, or none is ready: nothing has bound the claim";
                return Ok(Finding::stuck("claim", cause, "kubectl keyrail doctor"));
            }
            Ok(finding)
        }
        fault => Ok(fault?.unwrap_or(finding)),
    }
}

/// The provisioner of the claim's StorageClass, for a user who may not read that. It counts as ours
/// until Kubernetes has said otherwise.
fn provisioner_from_outside(claim: &PersistentVolumeClaim, events: &[Reported]) -> Option<String> {
    if let Some(provisioner) = claim.annotations().get(PROVISIONER) {
        return Some(provisioner.clone());
    }
    let absent = format!("{:?} not found", storage_class(claim));
    let is_absent = events.iter().any(|event| event.message.ends_with(&absent));
    (!is_absent).then(|| DRIVER.to_owned())
}

/// The finding, if the claim with the expected name is not this Pod's.
fn judge_owner(pod: &Pod, claim: &PersistentVolumeClaim) -> Option<Finding> {
    let (name, owners) = (claim.name_any(), claim.owner_references());
    if owners
        .iter()
        .any(|owner| Some(&owner.uid) == pod.metadata.uid.as_ref())
    {
        return None;
    }
    // Kubernetes removes a predecessor's claim by itself. Any other may hold someone's data.
    Some(
        if owners
            .iter()
            .any(|owner| owner.kind == "Pod" && owner.name == pod.name_any())
        {
            Finding::new(
                "claim",
                State::Waiting,
                format_args!("the claim {name} of the Pod before is still going"),
            )
        } else {
            Finding::stuck(
                "claim",
                format_args!("another claim has the name {name}: rename the volume"),
                edit(pod),
            )
        },
    )
}

/// `provisioner` is that of the claim's StorageClass, if the class exists.
fn judge_binding(pod: &Pod, claim: &PersistentVolumeClaim, provisioner: Option<&str>) -> Finding {
    let (name, storage) = (claim.name_any(), storage_class(claim));
    let bound = claim
        .spec
        .as_ref()
        .and_then(|spec| spec.volume_name.as_deref())
        .filter(|it| !it.is_empty());
    match (provisioner, bound) {
        (Some(other), _) if other != DRIVER => {
            let cause = format!(
                "the claim's StorageClass {storage} is another driver's, which gives it no secret: name {DRIVER}"
            );
            Finding::stuck("claim", cause, edit(pod))
        }
        (_, Some(bound)) => Finding::new(
            "claim",
            State::Ok,
            format_args!("{name} is bound to {bound}"),
        ),
        (None, None) => {
            let cause =
                format!("the claim's StorageClass {storage:?} does not exist: name {DRIVER}");
            Finding::stuck("claim", cause, "kubectl get storageclasses")
        }
        (Some(_), None) => Finding::new(
            "claim",
            State::Waiting,
            format_args!("the claim {name} is not bound yet"),
        ),
    }
}

fn storage_class(claim: &PersistentVolumeClaim) -> &str {
    claim
        .spec
        .as_ref()
        .and_then(|spec| spec.storage_class_name.as_deref())
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::object;

    fn pod() -> Pod {
        object(json!({"metadata": {"namespace": "shop", "name": "web", "uid": "new"}}))
    }

    #[test]
    fn only_a_predecessors_claim_goes_by_itself() {
        for (kind, name, uid, state) in [
            ("Pod", "web", "new", None),
            ("Pod", "web", "old", Some(State::Waiting)),
            ("Pod", "other", "old", Some(State::Stuck)),
            ("StatefulSet", "web", "old", Some(State::Stuck)),
        ] {
            let owner = json!({"apiVersion": "v1", "kind": kind, "name": name, "uid": uid});
            let claim =
                object(json!({"metadata": {"name": "web-tls", "ownerReferences": [owner]}}));
            assert_eq!(
                judge_owner(&pod(), &claim).map(|it| it.state),
                state,
                "{kind} {name} {uid}"
            );
        }
    }

    #[test]
    fn without_the_storage_class_the_claim_and_its_events_tell_its_provisioner() {
        let absent = r#"storageclass.storage.k8s.io "fast" not found"#;
        for (annotations, message, provisioner) in [
            (json!({}), "", Some(DRIVER)),
            (json!({}), absent, None),
            (json!({PROVISIONER: "ebs"}), absent, Some("ebs")),
        ] {
            let claim = object(
                json!({"metadata": {"annotations": annotations}, "spec": {"storageClassName": "fast"}}),
            );
            let event = Reported {
                message: message.to_owned(),
                ..Reported::default()
            };
            assert_eq!(
                provisioner_from_outside(&claim, &[event]).as_deref(),
                provisioner
            );
        }
    }

    #[test]
    fn a_claim_is_well_once_bound_unless_another_driver_bound_it() {
        for (provisioner, bound, state, words) in [
            (Some(DRIVER), "pv", State::Ok, "is bound to pv"),
            (None, "pv", State::Ok, "is bound to pv"),
            (Some(DRIVER), "", State::Waiting, "not bound yet"),
            (
                Some("ebs.csi.aws.com"),
                "pv",
                State::Stuck,
                "another driver's",
            ),
            (None, "", State::Stuck, "does not exist"),
        ] {
            let spec = json!({"storageClassName": "fast", "volumeName": bound});
            let claim = object(json!({"metadata": {"name": "web-tls"}, "spec": spec}));
            let finding = judge_binding(&pod(), &claim, provisioner);
            assert_eq!(finding.state, state, "{finding:?}");
            assert!(finding.detail.contains(words), "{finding:?}");
        }
    }
}
