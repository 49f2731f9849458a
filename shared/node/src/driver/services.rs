//! CSI's Identity and Node services.

use std::{sync::Arc, time::Duration};

use keyrail_bus::TraceId;
use keyrail_csi::{
    self as csi,
    identity_server::{Identity, IdentityServer},
    node_server::{Node, NodeServer},
    node_service_capability, plugin_capability,
};
use tonic::{Request, Response, Status, service::Routes};

use super::{Driver, Failure, HeldCall, deadline, request};
use crate::context::Context;

type Answer<T> = Result<Response<T>, Status>;

struct Services {
    context: Arc<Context>,
    driver: Arc<dyn Driver>,
}

/// The gRPC services of `driver`.
pub fn routes(context: Arc<Context>, driver: Arc<dyn Driver>) -> Routes {
    let services = Arc::new(Services { context, driver });
    Routes::new(IdentityServer::from_arc(services.clone()))
        .add_service(NodeServer::from_arc(services))
}

#[tonic::async_trait]
impl Identity for Services {
    async fn get_plugin_info(
        &self,
        _: Request<csi::GetPluginInfoRequest>,
    ) -> Answer<csi::GetPluginInfoResponse> {
        let vendor_version = env!("CARGO_PKG_VERSION").to_owned();
        Ok(Response::new(csi::GetPluginInfoResponse {
            name: self.driver.info().name.to_owned(),
            vendor_version,
        }))
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<csi::GetPluginCapabilitiesRequest>,
    ) -> Answer<csi::GetPluginCapabilitiesResponse> {
        let r#type = plugin_capability::service::Type::VolumeAccessibilityConstraints.into();
        let topology = csi::PluginCapability {
            service: Some(plugin_capability::Service { r#type }),
        };
        Ok(Response::new(csi::GetPluginCapabilitiesResponse {
            capabilities: Vec::from_iter(self.driver.info().has_topology.then_some(topology)),
        }))
    }

    async fn probe(&self, _: Request<csi::ProbeRequest>) -> Answer<csi::ProbeResponse> {
        Ok(Response::new(csi::ProbeResponse {
            ready: Some(csi::probe_response::Ready { value: true }),
        }))
    }
}

#[tonic::async_trait]
impl Node for Services {
    async fn node_publish_volume(
        &self,
        call: Request<csi::NodePublishVolumeRequest>,
    ) -> Answer<csi::NodePublishVolumeResponse> {
        let deadline = deadline::of(&call);
        let count = |failure: &Failure| {
            let metrics = &self.context.metrics;
            metrics.finished(failure.metric_label(), Duration::ZERO);
        };
        let request = request::Request::parse(call.into_inner(), &self.context.kubelet)
            .inspect_err(|failure| tracing::warn!(%failure, "refused a call"))
            .inspect_err(count)?;
        let _reservation = self
            .context
            .limits
            .admit_call(&request.pod.namespace)
            .map_err(|cause| {
                self.context
                    .events
                    .warn_of_wait(&request.pod, &request.target.directory, &cause);
                Failure::StillWaiting(cause)
            })
            .inspect_err(count)?;
        let held = HeldCall::new(self.context.clone(), self.driver.info(), request, deadline);
        let publishing = self.driver.clone().publish(held);
        TraceId::follow(
            tracing::info_span!("publish", trace = tracing::field::Empty),
            publishing,
        )
        .await?;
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
        match self.context.kubelet.target(&call.target_path) {
            Ok(target) => {
                let removed = self.driver.clone().unpublish(target.clone()).await;
                removed.map_err(|cause| Status::internal(cause.message))?;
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
        let r#type = node_service_capability::rpc::Type::VolumeMountGroup.into();
        let mount_group = csi::NodeServiceCapability {
            rpc: Some(node_service_capability::Rpc { r#type }),
        };
        Ok(Response::new(csi::NodeGetCapabilitiesResponse {
            capabilities: Vec::from_iter(self.driver.info().sets_group.then_some(mount_group)),
        }))
    }

    async fn node_get_info(
        &self,
        _: Request<csi::NodeGetInfoRequest>,
    ) -> Answer<csi::NodeGetInfoResponse> {
        // The kubelet makes the segment a label of the Node, and fails to register us if it
        // cannot be one.
        let fits_a_label = self.context.node.as_str().len() <= 63;
        let info = self.driver.info();
        let segments = [(format!("{}/node", info.name), self.context.node.to_string())].into();
        let accessible_topology =
            (fits_a_label && info.has_topology).then_some(csi::Topology { segments });
        Ok(Response::new(csi::NodeGetInfoResponse {
            node_id: self.context.node.to_string(),
            accessible_topology,
        }))
    }
}
