//! The kinds and names of the Secrets Store CSI Driver, which mounts secrets from external stores
//! such as Vault.

mod cache;
mod class;
mod definition;
mod rotation;
mod secret_sync;
mod synced;

pub use cache::Classes;
pub use class::{Class, ProviderName, find_class};
pub use definition::{
    ObjectStatus, PodStatus, SecretProviderClass, definitions, pod_status_resource,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use keyrail_fair::weight;
use keyrail_volume::{ObjectName, options::RawOptions};
pub use rotation::Rotation;
pub use secret_sync::{SecretSync, SecretSyncStatus};
pub use synced::{BadSecretObject, SyncedSecret};

use crate::coverage::Placement;

/// The CSI driver that Secrets Store volumes name.
pub const DRIVER: &str = "secrets-store.csi.k8s.io";
/// The volume attribute that names the class.
pub const CLASS_ATTRIBUTE: &str = "secretProviderClass";
/// An annotation on a class: how often its volumes are fetched again.
pub const ROTATION_ANNOTATION: &str = "keyrail.dev/rotation-interval";
/// An annotation on a class or a Pod. Each new value has the volumes fetched again.
pub const REFRESH_ANNOTATION: &str = "keyrail.dev/refresh";

/// What Keyrail keeps of a Pod that has Secrets Store volumes.
#[derive(Clone, Debug, PartialEq)]
pub struct Consumer {
    /// Those volumes.
    pub volumes: Vec<StoreVolume>,
    /// The owners to give its synced Secrets: the Pod's own owners, or else the Pod.
    pub owners: Vec<OwnerReference>,
    /// The value of its [`REFRESH_ANNOTATION`].
    pub refresh: Option<String>,
    /// Whether its phase is `Pending`.
    pub is_pending: bool,
    /// Where it may run. `None` once it has a node.
    pub placement: Option<Placement>,
}

/// One Secrets Store volume in a Pod's spec.
#[derive(Clone, Debug, PartialEq)]
pub struct StoreVolume {
    /// Its name in `spec.volumes`.
    pub name: ObjectName,
    /// Its SecretProviderClass. `None` if the attribute is missing or is not a valid name.
    pub class: Option<ObjectName>,
    /// Those of its attributes that are meant for Keyrail, and not for its provider.
    pub options: RawOptions,
    /// A container that mounts it, and can read only world-readable files.
    pub locked_out_container: Option<String>,
}

impl Consumer {
    pub(crate) fn weight(&self) -> usize {
        let names = self
            .volumes
            .iter()
            .flat_map(|it| [&it.name].into_iter().chain(&it.class))
            .map(ObjectName::as_str);
        weight::of_strings(names.chain(self.refresh.as_deref()))
            + weight::of_map(self.volumes.iter().flat_map(|it| it.options.iter()))
            + weight::of_json(&self.owners)
            + self.placement.as_ref().map_or(0, Placement::weight)
    }

    /// The SecretProviderClass that this volume names.
    pub fn class_of(&self, volume: &ObjectName) -> Option<&ObjectName> {
        self.volumes
            .iter()
            .find(|it| it.name == *volume)?
            .class
            .as_ref()
    }
}
