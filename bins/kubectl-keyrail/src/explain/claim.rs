//! Whether the claim of an ephemeral volume exists, is the Pod's own, and is bound.

use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaim, Pod},
    storage::v1::StorageClass,
};
use keyrail_api::pod::{PodFacts, PodVolume};
use keyrail_volume::DRIVER;
use kube::ResourceExt;

use super::steps::{Checked, down, edit};
use crate::{
    cluster::Cluster,
    output::{Finding, State},
};

pub async fn step(cluster: &Cluster, pod: &Pod, facts: &PodFacts, volume: &PodVolume) -> Checked {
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
    let class = match storage_class(&claim) {
        "" => None,
        name => cluster.get(cluster.all::<StorageClass>(), name).await?,
    };
    let finding = judge_binding(
        pod,
        &claim,
        class.as_ref().map(|class| class.provisioner.as_str()),
    );
    if finding.state != State::Waiting {
        return Ok(finding);
    }
    Ok(down(cluster, "claim", "provisioner")
        .await?
        .unwrap_or(finding))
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
                "its StorageClass {storage} is another driver's, which gives it no secret: name {DRIVER}"
            );
            Finding::stuck("claim", cause, edit(pod))
        }
        (_, Some(bound)) => Finding::new(
            "claim",
            State::Ok,
            format_args!("{name} is bound to {bound}"),
        ),
        (None, None) => {
            let cause = format!("its StorageClass {storage:?} does not exist: name {DRIVER}");
            Finding::stuck("claim", cause, "kubectl get storageclasses")
        }
        (Some(_), None) => Finding::new(
            "claim",
            State::Waiting,
            format_args!("{name} is not bound yet"),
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
