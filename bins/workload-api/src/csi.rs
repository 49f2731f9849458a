//! CSI's Identity and Node services, for the driver `csi.spiffe.io`.

mod publish;

use std::sync::Arc;

use keyrail_api::socket::DRIVER;
use keyrail_csi::{
    self as csi,
    identity_server::{Identity, IdentityServer},
    node_server::{Node, NodeServer},
};
use tonic::{Request, Response, Status, service::Routes};

use crate::{context::Context, volumes::Volumes};

type Answer<T> = Result<Response<T>, Status>;

struct Driver {
    context: Arc<Context>,
    volumes: Arc<Volumes>,
}

pub fn routes(context: Arc<Context>, volumes: Arc<Volumes>) -> Routes {
    let driver = Arc::new(Driver { context, volumes });
    Routes::new(IdentityServer::from_arc(driver.clone())).add_service(NodeServer::from_arc(driver))
}

#[tonic::async_trait]
impl Identity for Driver {
    async fn get_plugin_info(
        &self,
        _: Request<csi::GetPluginInfoRequest>,
    ) -> Answer<csi::GetPluginInfoResponse> {
        Ok(Response::new(csi::GetPluginInfoResponse {
            name: DRIVER.to_owned(),
            vendor_version: env!("CARGO_PKG_VERSION").to_owned(),
        }))
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<csi::GetPluginCapabilitiesRequest>,
    ) -> Answer<csi::GetPluginCapabilitiesResponse> {
        Ok(Response::new(Default::default()))
    }

    async fn probe(&self, _: Request<csi::ProbeRequest>) -> Answer<csi::ProbeResponse> {
        let ready = Some(csi::probe_response::Ready { value: true });
        Ok(Response::new(csi::ProbeResponse { ready }))
    }
}

#[tonic::async_trait]
impl Node for Driver {
    async fn node_publish_volume(
        &self,
        call: Request<csi::NodePublishVolumeRequest>,
    ) -> Answer<csi::NodePublishVolumeResponse> {
        self.publish(call).await?;
        Ok(Response::new(csi::NodePublishVolumeResponse {}))
    }

    async fn node_unpublish_volume(
        &self,
        call: Request<csi::NodeUnpublishVolumeRequest>,
    ) -> Answer<csi::NodeUnpublishVolumeResponse> {
        let call = call.into_inner();
        if call.volume_id.is_empty() || call.target_path.is_empty() {
            return Err(Status::invalid_argument(
                "the call needs a volume id and a target path",
            ));
        }
        match self.volumes.kubelet.target(&call.target_path) {
            Ok(target) => {
                let (volumes, removed) = (self.volumes.clone(), target.clone());
                tokio::task::spawn_blocking(move || volumes.unpublish(&removed))
                    .await
                    .map_err(|error| Status::internal(error.to_string()))?
                    .map_err(|error| Status::internal(error.to_string()))?;
                tracing::info!(%target, "unpublished");
            }
            // We have put nothing there, and an error would keep the Pod from being deleted.
            Err(error) => tracing::warn!(%error, "nothing to unpublish"),
        }
        Ok(Response::new(csi::NodeUnpublishVolumeResponse {}))
    }

    async fn node_get_capabilities(
        &self,
        _: Request<csi::NodeGetCapabilitiesRequest>,
    ) -> Answer<csi::NodeGetCapabilitiesResponse> {
        Ok(Response::new(Default::default()))
    }

    async fn node_get_info(
        &self,
        _: Request<csi::NodeGetInfoRequest>,
    ) -> Answer<csi::NodeGetInfoResponse> {
        Ok(Response::new(csi::NodeGetInfoResponse {
            node_id: self.context.node.to_string(),
            accessible_topology: None,
        }))
    }
}
