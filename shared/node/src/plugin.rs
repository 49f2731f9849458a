//! Serves a CSI driver on its socket, and registers it with the kubelet on a second one.

pub mod authority;
mod registration;

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use futures::TryStreamExt;
use keyrail_csi::registration::registration_server::RegistrationServer;
use keyrail_runtime::Server;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{service::Routes, transport};

use crate::kubelet::{KubeletDir, is_disk_fault};

/// Held calls end at once on a stop. This bounds the wait for a client that keeps its connection
/// open.
const DRAIN: Duration = Duration::from_secs(2);
const RETRY_BIND_AFTER: Duration = Duration::from_secs(2);

/// Why a driver is not served.
#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    /// A socket cannot be made at this path.
    #[error("cannot listen on {}: check --kubelet-dir", .0.display())]
    Listen(PathBuf, #[source] io::Error),
    /// A server ended by itself.
    #[error("the gRPC server failed")]
    Grpc(#[from] transport::Error),
}

/// Serves `services` as the CSI driver `name`, until the process is told to stop.
pub async fn serve(
    server: &Server,
    kubelet: &KubeletDir,
    name: &str,
    services: Routes,
) -> Result<(), ServeError> {
    let endpoint = kubelet.plugin_dir(name).join("csi.sock");
    // In this order: the kubelet calls the driver as soon as it sees the registration socket.
    let (_csi_socket, csi_calls) = match server
        .stop
        .run_until_cancelled(Socket::bind_when_writable(server, &endpoint))
        .await
    {
        Some(bound) => bound?,
        None => return Ok(()),
    };
    let (_registration_socket, registration_calls) =
        Socket::bind(&kubelet.registration_socket(name))?;

    let csi = transport::Server::builder()
        .add_routes(services)
        .serve_with_incoming_shutdown(csi_calls, server.stop.cancelled());
    let registration = transport::Server::builder()
        .add_service(RegistrationServer::new(registration::Registrar::new(
            server, name, &endpoint,
        )))
        .serve_with_incoming_shutdown(
            registration_calls.map_ok(authority::rewritten),
            server.stop.cancelled(),
        );
    let drained = async {
        server.stop.cancelled().await;
        tokio::time::sleep(DRAIN).await;
    };
    tokio::select! {
        served = async { tokio::try_join!(csi, registration) } => Ok(served.map(drop)?),
        () = drained => Ok(()),
    }
}

/// A socket's file, which is removed on drop. That is what deregisters a plugin.
struct Socket(PathBuf);

impl Socket {
    /// Waits while the disk is full or read-only. To exit would stop the renewals too.
    async fn bind_when_writable(
        server: &Server,
        path: &Path,
    ) -> Result<(Self, UnixListenerStream), ServeError> {
        let check = server.readiness.check(path.display().to_string());
        loop {
            match Self::bind(path) {
                Err(ServeError::Listen(_, cause)) if is_disk_fault(&cause) => {
                    check.pend(format_args!(
                        "the disk that holds it takes no socket: {cause}"
                    ));
                }
                bound => return bound.inspect(|_| check.pass()),
            }
            tokio::time::sleep(RETRY_BIND_AFTER).await;
        }
    }

    fn bind(path: &Path) -> Result<(Self, UnixListenerStream), ServeError> {
        let bind = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let _ = fs::remove_file(path);
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
        };
        let listener = bind().map_err(|cause| ServeError::Listen(path.to_owned(), cause))?;
        Ok((Self(path.to_owned()), UnixListenerStream::new(listener)))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
