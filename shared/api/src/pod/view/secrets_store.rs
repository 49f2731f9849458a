//! The part of a Pod that concerns its Secrets Store volumes.

use k8s_openapi::{api::core::v1::NodeAffinity, apimachinery::pkg::apis::meta::v1::OwnerReference};
use keyrail_volume::ObjectName;
use kube::{Resource, ResourceExt};
use serde::Deserialize;

use super::{Lockouts, PodView, Volume};
use crate::{
    coverage::Placement,
    secrets_store::{CLASS_ATTRIBUTE, Consumer, DRIVER, REFRESH_ANNOTATION, StoreVolume},
};

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Affinity {
    node_affinity: Option<NodeAffinity>,
}

impl PodView {
    pub(super) fn consumer(&self, lockouts: &Lockouts<'_>) -> Option<Consumer> {
        let volumes: Vec<_> = self
            .spec
            .volumes
            .iter()
            .filter_map(|volume| store_volume(volume, lockouts))
            .collect();
        if volumes.is_empty() {
            return None;
        }
        let mut owners = self.owner_references().to_vec();
        if owners.is_empty() {
            owners.extend(self.owner_ref(&()));
        }
        // Many Pods share a synced Secret, so no owner is its controller or waits for its deletion.
        let plain = |owner| OwnerReference {
            controller: None,
            block_owner_deletion: None,
            ..owner
        };
        let spec = &self.spec;
        Some(Consumer {
            volumes,
            owners: owners.into_iter().map(plain).collect(),
            refresh: self.annotations().get(REFRESH_ANNOTATION).cloned(),
            is_pending: self.status.phase == "Pending",
            placement: spec.node_name.is_empty().then(|| {
                Placement::new(
                    spec.node_selector.clone(),
                    spec.affinity.node_affinity.clone(),
                    spec.tolerations.clone(),
                )
            }),
        })
    }
}

fn store_volume(volume: &Volume, lockouts: &Lockouts<'_>) -> Option<StoreVolume> {
    let csi = volume.csi.as_ref().filter(|csi| csi.driver == DRIVER)?;
    let class = csi
        .volume_attributes
        .get(CLASS_ATTRIBUTE)
        .and_then(|name| ObjectName::typed(name).ok());
    Some(StoreVolume {
        name: volume.name.parse().ok()?,
        class,
        options: csi.volume_attributes.iter().collect(),
        locked_out_container: lockouts.get(&*volume.name).cloned(),
    })
}
