//! Removes the PersistentVolumes of claims that are gone.

use std::{fmt, sync::Arc};

use k8s_openapi::api::core::v1::PersistentVolume;
use keyrail_kube::{CallError, Mirror, call, run_work_queue};
use keyrail_runtime::Server;
use keyrail_volume::DRIVER;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
    runtime::watcher,
};
use prometheus_client::metrics::counter::Counter;
use serde_json::json;

use crate::claims::PROVISIONED_BY;

/// secret-operator's sidecar put this finalizer on its volumes. After a migration, only we can
/// remove it.
const SIDECAR_FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";

pub struct Reclaimer {
    released: Mirror<Released>,
    volumes: Api<PersistentVolume>,
    deleted: Counter,
}

impl Reclaimer {
    pub fn start(server: &Server, client: Client) -> Self {
        let volumes = Api::all(client);
        let released = Mirror::start(
            "volumes",
            volumes.clone(),
            watcher::Config::default(),
            Released::from_volume,
        );
        server.readiness.require(released.loaded());
        let deleted = server.metrics.add(
            "provisioner_volumes_deleted",
            "PersistentVolumes deleted",
            Counter::default(),
        );
        Self {
            released,
            volumes,
            deleted,
        }
    }

    pub async fn run(&self) {
        let mut changes = self.released.changes();
        let remove = async |volume: &Arc<Released>| match self.remove(volume).await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        };
        run_work_queue(
            || self.released.values(),
            async || changes.any().await,
            remove,
        )
        .await;
    }

    async fn remove(&self, volume: &Released) -> Result<(), CallError> {
        if volume.has_sidecar_finalizer {
            let metadata = json!({"uid": volume.uid, "$deleteFromPrimitiveList/finalizers": [SIDECAR_FINALIZER]});
            let patch = Patch::Strategic(json!({"metadata": metadata}));
            return call(self.volumes.patch_metadata(
                &volume.name,
                &PatchParams::default(),
                &patch,
            ))
            .await
            .map(drop);
        }
        let same_volume = Preconditions {
            uid: Some(volume.uid.clone()),
            resource_version: None,
        };
        call(self.volumes.delete(
            &volume.name,
            &DeleteParams::default().preconditions(same_volume),
        ))
        .await?;
        tracing::info!(volume = volume.name, "deleted a volume");
        self.deleted.inc();
        Ok(())
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Released {
    name: String,
    uid: String,
    has_sidecar_finalizer: bool,
}

impl Released {
    fn from_volume(volume: PersistentVolume) -> Option<Self> {
        let has_sidecar_finalizer = volume
            .finalizers()
            .iter()
            .any(|finalizer| finalizer == SIDECAR_FINALIZER);
        let is_due = volume.annotations().get(PROVISIONED_BY)? == DRIVER
            && volume.status.as_ref()?.phase.as_deref()? == "Released"
            && volume
                .spec
                .as_ref()?
                .persistent_volume_reclaim_policy
                .as_deref()?
                == "Delete"
            && (has_sidecar_finalizer || volume.metadata.deletion_timestamp.is_none());
        is_due.then_some(Self {
            name: volume.metadata.name?,
            uid: volume.metadata.uid?,
            has_sidecar_finalizer,
        })
    }
}

impl fmt::Display for Released {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "delete volume {}", self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_released_volumes_that_are_not_to_be_retained_are_removed() {
        for (provisioner, phase, policy, is_removed) in [
            (DRIVER, "Released", "Delete", true),
            (DRIVER, "Bound", "Delete", false),
            (DRIVER, "Released", "Retain", false),
            ("ebs.csi.aws.com", "Released", "Delete", false),
        ] {
            let volume = json!({
                "metadata": {"name": "pvc-1", "uid": "1", "annotations": {PROVISIONED_BY: provisioner}},
                "spec": {"persistentVolumeReclaimPolicy": policy},
                "status": {"phase": phase},
            });
            let released = Released::from_volume(serde_json::from_value(volume).unwrap());
            assert_eq!(
                released.is_some(),
                is_removed,
                "{provisioner} {phase} {policy}"
            );
        }
    }
}
