//! The kubelet's side of a CSI driver, which is the same for all of Keyrail's.
//!
//! A binary implements [`Driver`], and serves its [`routes`] with [`crate::plugin::serve`].

mod deadline;
mod failure;
mod held_call;
mod metrics;
mod request;
mod services;

use std::sync::Arc;

use keyrail_volume::Notice;

pub use self::{
    failure::Failure, held_call::HeldCall, metrics::MountMetrics, request::Request,
    services::routes,
};
use crate::kubelet::Target;

/// What differs between the drivers.
#[tonic::async_trait]
pub trait Driver: Send + Sync {
    /// Its name, and what it can do.
    fn info(&self) -> DriverInfo;

    /// NodePublishVolume. A live Pod waits for all that it asked for, and a deleting one waits for
    /// nothing.
    async fn publish(self: Arc<Self>, call: HeldCall) -> Result<(), Failure>;

    /// NodeUnpublishVolume. It succeeds for a volume that is not there.
    async fn unpublish(self: Arc<Self>, target: Target) -> Result<(), Notice>;
}

/// What the kubelet and users are told of a driver.
#[derive(Clone, Copy)]
pub struct DriverInfo {
    /// The name of its CSIDriver.
    pub name: &'static str,
    /// Its PersistentVolumes can be tied to one node, by a label that the kubelet sets.
    pub has_topology: bool,
    /// It applies the Pod's `fsGroup` itself.
    pub sets_group: bool,
    /// Where a Pod's spec asks for its volumes, for an error message.
    pub declared_in: &'static str,
}
