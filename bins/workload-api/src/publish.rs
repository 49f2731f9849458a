//! The driver `csi.spiffe.io`. A live Pod waits until it has an identity.

use std::sync::Arc;

use keyrail_api::socket::DRIVER;
use keyrail_node::{
    driver::{Driver, DriverInfo, Failure, HeldCall},
    kubelet::Target,
};
use keyrail_volume::{Notice, Reason};

use crate::{
    directory::DirectoryError,
    volumes::{Volume, Volumes},
};

#[tonic::async_trait]
impl Driver for Volumes {
    fn info(&self) -> DriverInfo {
        DriverInfo {
            name: DRIVER,
            has_topology: false,
            sets_group: false,
            declared_in: "volumes[].csi",
        }
    }

    async fn publish(self: Arc<Self>, call: HeldCall) -> Result<(), Failure> {
        let outcome = mount(self, &call).await;
        call.finish(outcome.map(|()| "served"))
    }

    async fn unpublish(self: Arc<Self>, target: Target) -> Result<(), Notice> {
        change_directory(move || self.remove(&target)).await
    }
}

async fn mount(volumes: Arc<Volumes>, call: &HeldCall) -> Result<(), Failure> {
    let target = call.request.target.clone();
    match call.hold_while_pod_lives(with_svid(&volumes, call)).await {
        Ok(volume) => change_directory(move || volumes.add(&target, volume))
            .await
            .map_err(Failure::WriteFailed),
        // The kubelet calls again after its own restart, and the Pod may still be draining.
        Err(Failure::PodIsGone | Failure::PodIsDeleting) if volumes.is_served(&target) => Ok(()),
        Err(Failure::PodIsDeleting) => Err(Failure::PodIsGone),
        Err(failure) => Err(failure),
    }
}

/// The volume, once it has an SVID.
async fn with_svid(volumes: &Volumes, call: &HeldCall) -> Result<Arc<Volume>, Failure> {
    let pod = call.live_pod().await?;
    let socket = pod
        .socket(call.volume_name())
        .ok_or_else(|| call.not_in_spec())?;
    socket.warnings().for_each(|warning| call.warn(&warning));
    socket.class.clone().map_err(Failure::Refused)?;

    let volume = volumes.get_or_start(&pod.id, &call.request.target);
    let mut changes = volume.identity.state.subscribe();
    loop {
        let state = changes.borrow_and_update().clone();
        match (state.svid, state.failure) {
            (Some(_), _) => return Ok(volume),
            (None, Some(failure)) if failure.is_final => {
                return Err(Failure::Refused(failure.cause));
            }
            (None, Some(failure)) => call.wait_for(failure.cause),
            (None, None) => {}
        }
        // The sender is in the volume that we hold.
        let _ = changes.changed().await;
    }
}

async fn change_directory(
    change: impl FnOnce() -> Result<(), DirectoryError> + Send + 'static,
) -> Result<(), Notice> {
    tokio::task::spawn_blocking(change)
        .await
        .map_err(|error| Notice::new(Reason::WriteFailed, error))?
        .map_err(|error| Notice::new(Reason::WriteFailed, error))
}
