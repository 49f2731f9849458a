//! What differs between the CSI drivers that csi-node serves.

use std::sync::Arc;

use keyrail_node::kubelet::Target;

use crate::{
    call::HeldCall,
    failure::Failure,
    volumes::{VolumeError, Volumes},
};

#[tonic::async_trait]
pub trait Driver: Send + Sync {
    fn name(&self) -> &'static str;

    fn volumes(&self) -> &Arc<Volumes>;

    /// NodePublishVolume. A live Pod waits for all that it asked for, and a deleting one waits for
    /// nothing.
    async fn publish(self: Arc<Self>, call: HeldCall) -> Result<(), Failure>;

    async fn unpublish(&self, target: &Target) -> Result<(), VolumeError> {
        self.volumes().handle(target).unpublish().await
    }
}
