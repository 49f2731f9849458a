//! cert-manager's CSI driver on node1, with the registration that its sidecar would do.

use std::{fs, path::Path};

use futures::TryStreamExt;
use keyrail_csi::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
    registration_server::{Registration, RegistrationServer},
};
use keyrail_e2e::{
    Sandbox,
    cert_manager::real,
    kinds::{CSI_DRIVER, CSI_NODE},
    outside::{Server, given},
};
use keyrail_node::plugin::authority;
use serde_json::json;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status};

pub const NAME: &str = "csi.cert-manager.io";
const DIRECTORY: &str = "/var/lib/kubelet/plugins/cert-manager";
const REGISTRATION: &str = "/var/lib/kubelet/plugins_registry/cert-manager.sock";

pub struct Driver {
    _server: Server,
    _registrar: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
}

impl Driver {
    pub async fn start(sandbox: &Sandbox) -> Self {
        let spec = json!({"podInfoOnMount": true, "volumeLifecycleModes": ["Ephemeral"]});
        sandbox
            .create_cluster_wide(CSI_DRIVER, NAME, json!({"spec": spec}))
            .await;
        let socket = format!("{DIRECTORY}/csi.sock");
        fs::create_dir_all(DIRECTORY).unwrap();
        let data = Path::new(DIRECTORY).join(&sandbox.namespace);
        let server = real::driver(&given("cert-manager-driver"), socket.as_ref(), &data, &[]).await;

        let calls = UnixListenerStream::new(UnixListener::bind(REGISTRATION).unwrap());
        let calls = calls.map_ok(authority::rewritten);
        let service = RegistrationServer::new(Registrar(socket));
        let registrar =
            tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, calls));
        let has_it = |node: &serde_json::Value| node["spec"].to_string().contains(NAME);
        sandbox
            .cluster
            .all(CSI_NODE)
            .until("node1", "to list the driver", has_it)
            .await;
        Self {
            _server: server,
            _registrar: AbortOnDropHandle::new(registrar),
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let _ = fs::remove_file(REGISTRATION);
    }
}

struct Registrar(String);

#[tonic::async_trait]
impl Registration for Registrar {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(PluginInfo {
            r#type: "CSIPlugin".to_owned(),
            name: NAME.to_owned(),
            endpoint: self.0.clone(),
            supported_versions: vec!["1.0.0".to_owned()],
        }))
    }

    async fn notify_registration_status(
        &self,
        _: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
