//! The two sockets that the kubelet calls for each driver.

mod authority;
mod csi;
mod registration;

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use futures::TryStreamExt;
use keyrail_csi::{
    identity_server::IdentityServer, node_server::NodeServer,
    registration::registration_server::RegistrationServer,
};
use keyrail_runtime::Server;
use keyrail_volume::ObjectName;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport;

pub use self::csi::Volumes;
use crate::target::KubeletDir;

/// Held calls end at once on a stop. This bounds the wait for a client that keeps its connection open.
const DRAIN: Duration = Duration::from_secs(2);

pub async fn serve(
    server: &Server,
    kubelet: &KubeletDir,
    node: ObjectName,
    volumes: Volumes,
) -> anyhow::Result<()> {
    let name = volumes.driver();
    let endpoint = kubelet.plugin_dir(name).join("csi.sock");
    let driver = Arc::new(csi::Driver {
        node,
        kubelet: kubelet.clone(),
        volumes,
    });
    // In this order: the kubelet calls the driver as soon as it sees the registration socket.
    let (_csi_socket, csi_calls) = Socket::bind(&endpoint)?;
    let (_registration_socket, registration_calls) =
        Socket::bind(&kubelet.registration_socket(name))?;

    let csi = transport::Server::builder()
        .add_service(IdentityServer::from_arc(driver.clone()))
        .add_service(NodeServer::from_arc(driver))
        .serve_with_incoming_shutdown(csi_calls, server.stop.cancelled());
    let registration = transport::Server::builder()
        .add_service(RegistrationServer::new(registration::Registrar::new(
            server, name, &endpoint,
        )))
        .serve_with_incoming_shutdown(
            registration_calls.map_ok(authority::mended),
            server.stop.cancelled(),
        );
    let drained = async {
        server.stop.cancelled().await;
        tokio::time::sleep(DRAIN).await;
    };
    tokio::select! {
        served = async { tokio::try_join!(csi, registration) } => served.map(drop).context("the gRPC server failed"),
        () = drained => Ok(()),
    }
}

/// A socket's file, which is removed on drop. That is what deregisters a plugin.
struct Socket(PathBuf);

impl Socket {
    fn bind(path: &Path) -> anyhow::Result<(Self, UnixListenerStream)> {
        let bind = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let _ = fs::remove_file(path);
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
        };
        let listener = bind()
            .with_context(|| format!("cannot listen on {}: check --kubelet-dir", path.display()))?;
        Ok((Self(path.to_owned()), UnixListenerStream::new(listener)))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
