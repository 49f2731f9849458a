//! Registers a driver with the kubelet, which a sidecar does for most drivers.

use std::path::Path;

use keyrail_csi::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
    registration_server::Registration,
};
use keyrail_runtime::{Check, Server};
use tonic::{Request, Response, Status};

pub struct Registrar {
    info: PluginInfo,
    registered: Check,
}

impl Registrar {
    pub fn new(server: &Server, driver: &str, endpoint: &Path) -> Self {
        let registered = server.readiness.check(format!("registration of {driver}"));
        registered
            .pend("the kubelet has not called yet: if this lasts, check that --kubelet-dir is its root directory");
        let info = PluginInfo {
            r#type: "CSIPlugin".to_owned(),
            name: driver.to_owned(),
            endpoint: endpoint.display().to_string(),
            supported_versions: vec!["1.0.0".to_owned()],
        };
        Self { info, registered }
    }
}

#[tonic::async_trait]
impl Registration for Registrar {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(self.info.clone()))
    }

    async fn notify_registration_status(
        &self,
        status: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        match status.into_inner() {
            RegistrationStatus {
                plugin_registered: true,
                ..
            } => self.registered.pass(),
            RegistrationStatus { error, .. } => self
                .registered
                .pend(format_args!("the kubelet refused: {error}")),
        }
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
