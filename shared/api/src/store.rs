//! The kinds and names of the Secrets Store CSI Driver, which delivers secrets from outside stores.

mod class;
mod definition;
mod rotation;

pub use class::{BadSecretObject, Class, ProviderName, SyncedSecret, find_class};
pub use definition::{
    ObjectStatus, PodStatus, SecretProviderClass, definitions, pod_status_resource,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use keyrail_volume::ObjectName;
pub use rotation::Rotation;

use crate::coverage::Placement;

pub const DRIVER: &str = "secrets-store.csi.k8s.io";
/// The volume attribute that names the class.
pub const CLASS_ATTRIBUTE: &str = "secretProviderClass";
/// On a class: how often its volumes are fetched again.
pub const ROTATION_ANNOTATION: &str = "keyrail.dev/rotation-interval";
/// On a class or a Pod: each new value has the volumes fetched again.
pub const REFRESH_ANNOTATION: &str = "keyrail.dev/refresh";

/// A Pod, as a user of outside stores.
#[derive(Clone, Debug, PartialEq)]
pub struct Consumer {
    pub volumes: Vec<StoreVolume>,
    /// Whose life its Secrets share: its own owners, or else itself.
    pub owners: Vec<OwnerReference>,
    pub refresh: Option<String>,
    pub is_pending: bool,
    /// Only until it has a node.
    pub placement: Option<Placement>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StoreVolume {
    pub name: ObjectName,
    /// `None` if the attribute is missing or no name.
    pub class: Option<ObjectName>,
    /// A container that mounts it, and can read only what everyone may.
    pub locked_out_container: Option<String>,
}

impl Consumer {
    pub fn class_of(&self, volume: &ObjectName) -> Option<&ObjectName> {
        self.volumes
            .iter()
            .find(|it| it.name == *volume)?
            .class
            .as_ref()
    }
}
