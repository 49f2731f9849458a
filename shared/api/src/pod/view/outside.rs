//! The part of a Pod that concerns outside stores.

use k8s_openapi::{api::core::v1::NodeAffinity, apimachinery::pkg::apis::meta::v1::OwnerReference};
use keyrail_volume::ObjectName;
use kube::{Resource, ResourceExt};
use serde::Deserialize;

use super::{PodView, Volume};
use crate::{
    coverage::Placement,
    store::{CLASS_ATTRIBUTE, Consumer, DRIVER, REFRESH_ANNOTATION, StoreVolume},
};

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Affinity {
    node_affinity: Option<NodeAffinity>,
}

impl PodView {
    pub(super) fn consumer(&self) -> Option<Consumer> {
        let volumes: Vec<_> = self
            .spec
            .volumes
            .iter()
            .filter_map(|volume| self.store_volume(volume))
            .collect();
        if volumes.is_empty() {
            return None;
        }
        let mut owners = self.owner_references().to_vec();
        if owners.is_empty() {
            owners.extend(self.owner_ref(&()));
        }
        // Many Pods share a Secret, so none is its controller, and it holds up nobody's deletion.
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

    fn store_volume(&self, volume: &Volume) -> Option<StoreVolume> {
        let csi = volume.csi.as_ref().filter(|csi| csi.driver == DRIVER)?;
        let class = csi
            .volume_attributes
            .get(CLASS_ATTRIBUTE)
            .and_then(|name| ObjectName::typed(name).ok());
        Some(StoreVolume {
            name: volume.name.parse().ok()?,
            class,
            locked_out_container: self.locked_out_of(volume),
        })
    }
}
