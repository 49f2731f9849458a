//! A provider for the `store` tests: `test-provider SOCKET`.
//!
//! Its store is the directory in the parameter `store`, and each file there is an object. While
//! `.fail` is there it fails with that text, and while `.hang` is there it does not answer. It
//! appends each request to `.requests`. With the parameter `style: itself` it writes into the
//! target, as AWS's provider does. `mode` is octal.

use std::{
    collections::HashMap,
    env, fs,
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use anyhow::Context;
use keyrail_csi::provider::{
    File, MountRequest, MountResponse, ObjectVersion, VersionRequest, VersionResponse,
    csi_driver_provider_server::{CsiDriverProvider, CsiDriverProviderServer},
};
use serde_json::{Value, json};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status, transport::Server};

struct Provider;

#[tonic::async_trait]
impl CsiDriverProvider for Provider {
    async fn version(
        &self,
        _: Request<VersionRequest>,
    ) -> Result<Response<VersionResponse>, Status> {
        Ok(Response::new(VersionResponse {
            version: "v1alpha1".to_owned(),
            ..VersionResponse::default()
        }))
    }

    async fn mount(
        &self,
        request: Request<MountRequest>,
    ) -> Result<Response<MountResponse>, Status> {
        mount(request.into_inner())
            .await
            .map(Response::new)
            .map_err(|error| Status::unknown(format!("{error:#}")))
    }
}

async fn mount(request: MountRequest) -> anyhow::Result<MountResponse> {
    let attributes: HashMap<String, String> = serde_json::from_str(&request.attributes)?;
    let secrets: Value = serde_json::from_str(&request.secrets)?;
    let store = Path::new(
        attributes
            .get("store")
            .context("the parameter `store` is missing")?,
    );
    let mode = attributes
        .get("mode")
        .map_or(request.permission.parse(), |mode| {
            u32::from_str_radix(mode, 8)
        })?;
    let line = format!(
        "{}\n",
        json!({"attributes": attributes, "secrets": secrets})
    );
    fs::File::options()
        .create(true)
        .append(true)
        .open(store.join(".requests"))?
        .write_all(line.as_bytes())?;

    // Read first, so that a test which edits the store and then ends a failure is seen to have done
    // both.
    let failure = fs::read_to_string(store.join(".fail"));
    let mut response = MountResponse::default();
    for entry in fs::read_dir(store)?.collect::<io::Result<Vec<_>>>()? {
        let path = entry.file_name().to_string_lossy().into_owned();
        if path.starts_with('.') {
            continue;
        }
        let contents = fs::read(entry.path())?;
        response.object_version.push(ObjectVersion {
            id: path.clone(),
            version: contents.len().to_string(),
        });
        if attributes
            .get("style")
            .is_some_and(|style| style == "itself")
        {
            let file = Path::new(&request.target_path).join(path);
            fs::write(&file, contents)?;
            fs::set_permissions(file, PermissionsExt::from_mode(mode))?;
        } else {
            response.files.push(File {
                path,
                mode: mode.try_into()?,
                contents,
            });
        }
    }
    // After its writes, which is the worst time for the driver.
    while store.join(".hang").exists() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    match failure {
        Ok(text) => {
            anyhow::bail!(text.replace("REQUEST", &format!("{} {secrets}", request.attributes)))
        }
        Err(_) => Ok(response),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let socket = env::args().nth(1).context("usage: test-provider SOCKET")?;
    let _ = fs::remove_file(&socket);
    let calls = UnixListenerStream::new(UnixListener::bind(socket)?);
    Ok(Server::builder()
        .add_service(CsiDriverProviderServer::new(Provider))
        .serve_with_incoming(calls)
        .await?)
}
