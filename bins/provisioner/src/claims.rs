//! Gives each new claim a PersistentVolume.

use std::{
    collections::BTreeMap,
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use k8s_openapi::{
    api::core::v1::{
        CSIPersistentVolumeSource, ObjectReference, PersistentVolume, PersistentVolumeClaim,
        PersistentVolumeSpec, VolumeNodeAffinity,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use keyrail_api::pod;
use keyrail_fair::weight;
use keyrail_kube::{
    CallError, Mirror, Quota, call,
    event::{Event, Recorder},
    or_next_second, run_fair_work_queue,
};
use keyrail_messages::classes::WhichNodes;
use keyrail_runtime::Server;
use keyrail_volume::{
    DRIVER, Notice, ObjectName, PodId, keys,
    options::{Options, RawOptions},
};
use kube::{
    Api, Client, ResourceExt,
    api::{ObjectMeta, PostParams},
    runtime::watcher,
};
use prometheus_client::metrics::counter::Counter;

use crate::placement::Placer;

/// Kubernetes sets this annotation to the provisioner that should handle the claim.
const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";
pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
pub const COMPONENT: &str = "keyrail-provisioner";
/// Room for about 10,000 claims that wait at once. The others are fetched as these are bound.
const QUOTA: Quota<Claim> = Quota {
    mib_per_namespace: 16,
    weigh: Claim::weight,
};

pub struct Binder {
    unbound: Mirror<Claim>,
    volumes: Api<PersistentVolume>,
    recorder: Recorder,
    placer: Placer,
    created: Counter,
}

impl Binder {
    pub fn start(server: &Server, client: Client, recorder: Recorder, placer: Placer) -> Self {
        let unbound = Mirror::with_quota(
            "claims",
            Api::all(client.clone()),
            watcher::Config::default(),
            QUOTA,
            Claim::if_unbound,
        );
        server.readiness.require(unbound.loaded());
        Self {
            unbound,
            placer,
            volumes: Api::all(client),
            recorder,
            created: server.metrics.add(
                "provisioner_volumes_created",
                "PersistentVolumes created",
                Counter::default(),
            ),
        }
    }

    pub async fn run(&self) {
        let mut changes = self.unbound.changes();
        run_fair_work_queue(
            || self.due(),
            |claim| &claim.namespace,
            async || or_next_second(changes.any()).await,
            async |claim: &Arc<Claim>| self.bind(claim).await,
        )
        .await;
    }

    /// The claims that can be bound. The others get a warning.
    fn due(&self) -> Vec<Arc<Claim>> {
        let mut claims = self.unbound.values();
        for claim in &claims {
            if let Some(fault) = claim.fault {
                let event = Event::warning(claim.reference(), "InvalidClaim", fault);
                self.recorder.record(event);
            }
        }
        claims.retain(|claim| claim.fault.is_none());
        claims
    }

    async fn affinity(
        &self,
        claim: &Claim,
    ) -> Result<Option<VolumeNodeAffinity>, (WhichNodes, Notice)> {
        let (Some((pod, volume)), Ok(options)) = (
            claim.pod_volume.clone(),
            Options::parse(&claim.options.iter().collect()),
        ) else {
            return Ok(None);
        };
        let request = WhichNodes { pod, volume };
        self.placer
            .affinity(&options, &request)
            .await
            .map_err(|cause| (request, cause))
    }

    async fn bind(&self, claim: &Claim) -> Result<(), CallError> {
        let affinity = match self.affinity(claim).await {
            Ok(affinity) => affinity,
            // The claim stays unbound, so the work queue retries it later.
            Err((WhichNodes { pod, volume }, cause)) => {
                let message = format!("volume {volume}: {cause}");
                let event = Event::warning(pod::reference(&pod), &cause.reason, message);
                self.recorder.record(event.with_detail(cause.detail));
                return Ok(());
            }
        };
        match call(
            self.volumes
                .create(&PostParams::default(), &claim.volume(affinity)),
        )
        .await
        {
            Ok(volume) => {
                tracing::info!(
                    claim.namespace,
                    claim.name,
                    volume = volume.name_any(),
                    "created a volume"
                );
                self.created.inc();
                Ok(())
            }
            // The name follows from the claim's UID, so this is our own earlier work.
            Err(error) if error.is_conflict() => Ok(()),
            Err(error) => {
                let message = format!("cannot create a PersistentVolume: {error}");
                let event = Event::warning(claim.reference(), "ProvisioningFailed", message);
                self.recorder.record(event);
                Err(error)
            }
        }
    }
}

#[derive(PartialEq, Eq)]
struct Claim {
    namespace: String,
    name: String,
    uid: String,
    storage_class: Option<String>,
    access_modes: Option<Vec<String>>,
    size: Option<String>,
    options: BTreeMap<String, String>,
    /// The Pod that owns it, and that Pod's name for the volume.
    pod_volume: Option<(PodId, ObjectName)>,
    /// Why no Pod could ever mount it.
    fault: Option<&'static str>,
}

/// Hashes only the UID: the work queue hashes the whole backlog after each write, and a claim's
/// options can be long.
impl Hash for Claim {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.uid.hash(hasher);
    }
}

impl Claim {
    fn weight(&self) -> usize {
        size_of::<Self>()
            + weight::of_map(&self.options)
            + weight::of_strings(self.access_modes.iter().flatten())
    }

    fn if_unbound(claim: PersistentVolumeClaim) -> Option<Self> {
        let is_ours = claim
            .annotations()
            .get(PROVISIONER)
            .is_some_and(|provisioner| provisioner == DRIVER);
        let owner = claim
            .owner_references()
            .iter()
            .find(|it| it.controller == Some(true) && it.api_version == "v1" && it.kind == "Pod");
        let has_pod = owner.is_some();
        let pod_volume = owner.and_then(|owner| {
            let pod = PodId {
                namespace: claim.namespace()?.parse().ok()?,
                name: owner.name.parse().ok()?,
                uid: owner.uid.parse().ok()?,
            };
            Some((
                pod,
                claim
                    .name_any()
                    .strip_prefix(&format!("{}-", owner.name))?
                    .parse()
                    .ok()?,
            ))
        });
        let (metadata, spec) = (claim.metadata, claim.spec?);
        if !is_ours
            || metadata.deletion_timestamp.is_some()
            || spec.volume_name.is_some_and(|name| !name.is_empty())
        {
            return None;
        }
        let fault = if !has_pod {
            Some(
                "no Pod owns this claim: ask for the volume in the Pod's spec, under volumes[].ephemeral.volumeClaimTemplate. \
                 If the claim was restored from a backup, delete it, and Kubernetes makes it anew",
            )
        } else if spec.volume_mode.as_deref() == Some("Block") {
            Some("volumeMode is Block, but a Keyrail volume holds files: remove volumeMode")
        } else {
            None
        };
        Some(Self {
            namespace: metadata.namespace?,
            name: metadata.name?,
            uid: metadata.uid?,
            storage_class: spec.storage_class_name,
            access_modes: spec.access_modes,
            size: spec
                .resources
                .and_then(|resources| resources.requests?.remove("storage"))
                .map(|size| size.0),
            options: metadata
                .annotations
                .into_iter()
                .flatten()
                .collect::<RawOptions>()
                .into_map(),
            pod_volume,
            fault,
        })
    }

    fn reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: Some("v1".to_owned()),
            kind: Some("PersistentVolumeClaim".to_owned()),
            namespace: Some(self.namespace.clone()),
            name: Some(self.name.clone()),
            uid: Some(self.uid.clone()),
            ..ObjectReference::default()
        }
    }

    fn volume(&self, node_affinity: Option<VolumeNodeAffinity>) -> PersistentVolume {
        // Keyrail reads options from the Pod. They are copied so that secret-operator could mount
        // the volume too.
        let mut attributes = self.options.clone();
        attributes.insert(keys::CLAIM_NAME.to_owned(), self.name.clone());
        PersistentVolume {
            metadata: ObjectMeta {
                name: Some(format!("pvc-{}", self.uid)),
                annotations: Some([(PROVISIONED_BY.to_owned(), DRIVER.to_owned())].into()),
                ..ObjectMeta::default()
            },
            spec: Some(PersistentVolumeSpec {
                claim_ref: Some(self.reference()),
                node_affinity,
                storage_class_name: self.storage_class.clone(),
                access_modes: self.access_modes.clone(),
                capacity: self
                    .size
                    .clone()
                    .map(|size| [("storage".to_owned(), Quantity(size))].into()),
                persistent_volume_reclaim_policy: Some("Delete".to_owned()),
                csi: Some(CSIPersistentVolumeSource {
                    driver: DRIVER.to_owned(),
                    volume_handle: self.uid.clone(),
                    volume_attributes: Some(attributes),
                    ..CSIPersistentVolumeSource::default()
                }),
                ..PersistentVolumeSpec::default()
            }),
            status: None,
        }
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "bind claim {}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn claim(edit: impl FnOnce(&mut Value)) -> Option<Claim> {
        let mut claim = json!({
            "metadata": {
                "namespace": "demo", "name": "web-tls", "uid": "1",
                "annotations": {PROVISIONER: DRIVER, keys::CLASS: "tls", keys::CLAIM_NAME: "another"},
                "ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": "web", "uid": "2", "controller": true}],
            },
            "spec": {"resources": {"requests": {"storage": "1"}}},
        });
        edit(&mut claim);
        Claim::if_unbound(serde_json::from_value(claim).unwrap())
    }

    #[test]
    fn a_volume_names_its_real_claim_whatever_the_annotations_say() {
        let attributes = claim(|_| {})
            .unwrap()
            .volume(None)
            .spec
            .unwrap()
            .csi
            .unwrap()
            .volume_attributes;
        assert_eq!(
            json!(attributes),
            json!({keys::CLASS: "tls", keys::CLAIM_NAME: "web-tls"})
        );
    }

    #[test]
    fn bound_deleted_and_foreign_claims_are_passed_over() {
        assert!(claim(|claim| claim["spec"]["volumeName"] = json!("pvc-1")).is_none());
        assert!(
            claim(|claim| claim["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z"))
                .is_none()
        );
        assert!(
            claim(|claim| claim["metadata"]["annotations"][PROVISIONER] = json!("other")).is_none()
        );
    }

    #[test]
    fn a_claim_that_no_pod_could_mount_has_a_fault() {
        assert_eq!(claim(|_| {}).unwrap().fault, None);
        assert!(
            claim(|claim| claim["metadata"]["ownerReferences"] = json!([]))
                .unwrap()
                .fault
                .is_some()
        );
        assert!(
            claim(|claim| claim["spec"]["volumeMode"] = json!("Block"))
                .unwrap()
                .fault
                .is_some()
        );
    }
}
