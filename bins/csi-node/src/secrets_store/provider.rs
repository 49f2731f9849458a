//! Calls provider plugins. Each call has a connection of its own, so that none waits behind
//! another.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use futures::future::join_all;
use keyrail_api::secrets_store::{Class, ProviderName};
use keyrail_csi::provider::{
    File, MountResponse, VersionRequest, csi_driver_provider_client::CsiDriverProviderClient,
};
use keyrail_node::driver::Request;
use keyrail_volume::{Notice, ObjectName, Reason, file_name::FileName};
use tokio::time::{Instant, timeout};
use tonic::{
    Code,
    transport::{Channel, Endpoint, Uri},
};

use super::credentials::{self, DEFAULT_MODE};
use crate::volumes::{MAX_BYTES, Provided, ProvidedFile, Record, VolumeHandle};

/// Within the kubelet's two minutes.
const TIMEOUT: Duration = Duration::from_secs(100);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
const LONGEST_MESSAGE: usize = 1500;

type Client = CsiDriverProviderClient<Channel>;

pub struct Providers {
    pub node: ObjectName,
    pub directories: Vec<PathBuf>,
}

pub struct Fetched {
    pub files: Provided,
    pub objects: BTreeMap<String, String>,
    /// Whether to put the files behind `..data`. False if the provider wrote them itself, since
    /// their readers then expect plain files.
    pub wants_links: bool,
}

impl Providers {
    pub fn notice(
        &self,
        reason: Reason,
        provider: &ProviderName,
        what: impl fmt::Display,
    ) -> Notice {
        Notice::new(
            reason,
            format_args!("provider {provider} on node {} {what}", self.node),
        )
    }

    /// Calls the provider once. Nothing that the volume's readers see is touched.
    pub async fn fetch(
        &self,
        class: &Class,
        call: &Request,
        handle: &VolumeHandle,
        record: &Record,
    ) -> Result<Fetched, Notice> {
        let failed = |what: String| {
            let what = credentials::redact(&what, &call.attributes, &call.secrets);
            let what = &what[..what.floor_char_boundary(LONGEST_MESSAGE)];
            self.notice(Reason::ProviderFailed, &class.provider, what)
        };
        let mut client = self.connect(&class.provider).await?;
        let inbox = handle
            .open_inbox(record.clone())
            .await
            .map_err(|error| error.notice())?;
        let mut request = tonic::Request::new(credentials::mount_request(call, class, &inbox));
        request.set_timeout(TIMEOUT);
        let started = Instant::now();
        let MountResponse {
            object_version,
            error,
            files,
        } = match client.mount(request).await {
            Ok(response) => response.into_inner(),
            Err(status) if status.code() == Code::Cancelled && started.elapsed() >= TIMEOUT => {
                let what = format_args!(
                    "gave no answer in {TIMEOUT:?}: check its log, and its way to the store"
                );
                return Err(self.notice(Reason::ProviderSilent, &class.provider, what));
            }
            Err(status) => {
                return Err(failed(format!(
                    "failed ({:?}): {}",
                    status.code(),
                    status.message()
                )));
            }
        };
        if let Some(error) = error.filter(|error| !error.code.is_empty()) {
            return Err(failed(format!(
                "failed with the code {}: check its log",
                error.code
            )));
        }
        let wants_links = !files.is_empty();
        let files = match wants_links {
            true => checked(files).map_err(|fault| failed(format!("gave {fault}")))?,
            false => handle
                .read_provided(Some(inbox))
                .await
                .map_err(|error| failed(format!("wrote unusable files: {error}")))?,
        };
        if files.is_empty() || object_version.is_empty() {
            let fix = "check the class's parameters and, if it writes files itself, that it mounts the kubelet's \
                       pods directory with HostToContainer propagation";
            return Err(failed(format!(
                "gave no files, or no versions of them: {fix}"
            )));
        }
        let objects = object_version
            .into_iter()
            .map(|object| (object.id, object.version))
            .collect();
        Ok(Fetched {
            files,
            objects,
            wants_links,
        })
    }

    /// The first socket that has a listener, so that a leftover one does not hide a provider that
    /// has moved.
    async fn connect(&self, provider: &ProviderName) -> Result<Client, Notice> {
        let sockets: Vec<_> = self
            .directories
            .iter()
            .map(|it| it.join(format!("{provider}.sock")))
            .collect();
        let mut dead = None;
        for socket in sockets.iter().filter(|socket| socket.exists()) {
            match dial(socket).await {
                Some(client) => return Ok(client),
                None => dead = Some(socket.display()),
            }
        }
        let what = match dead {
            Some(socket) => {
                format!("does not listen on its socket {socket}: check its Pod on that node")
            }
            None => {
                let sockets: Vec<_> = sockets
                    .iter()
                    .map(|socket| socket.to_string_lossy())
                    .collect();
                format!(
                    "has no socket at {}: run its DaemonSet on that node",
                    sockets.join(" or ")
                )
            }
        };
        Err(self.notice(Reason::ProviderMissing, provider, what))
    }

    /// Each socket's name, and when it was made, which shows a provider's restart.
    pub fn sockets(&self) -> Vec<(ProviderName, [i64; 2])> {
        let entries = self
            .directories
            .iter()
            .filter_map(|directory| fs::read_dir(directory).ok())
            .flatten()
            .flatten();
        let socket = |entry: fs::DirEntry| {
            let (name, file) = (
                entry
                    .file_name()
                    .to_str()?
                    .strip_suffix(".sock")?
                    .parse()
                    .ok()?,
                entry.metadata().ok()?,
            );
            Some((name, [file.mtime(), file.mtime_nsec()]))
        };
        entries.filter_map(socket).collect()
    }

    pub async fn answering(&self, sockets: &[(ProviderName, [i64; 2])]) -> BTreeSet<String> {
        let probes = sockets.iter().map(async |(name, _)| {
            let mut client = self.connect(name).await.ok()?;
            let answer = timeout(
                PROBE_TIMEOUT,
                client.version(VersionRequest {
                    version: "v1alpha1".to_owned(),
                }),
            )
            .await;
            // No mount needs `Version`, so "unimplemented" also shows that the provider is
            // alive.
            answer
                .ok()?
                .err()
                .is_none_or(|status| status.code() == Code::Unimplemented)
                .then(|| name.to_string())
        });
        join_all(probes).await.into_iter().flatten().collect()
    }
}

async fn dial(socket: &Path) -> Option<Client> {
    let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display())).ok()?;
    // Some providers insist on this authority.
    let endpoint = endpoint.origin(Uri::from_static("http://localhost"));
    let channel = timeout(PROBE_TIMEOUT, endpoint.connect())
        .await
        .ok()?
        .ok()?;
    Some(Client::new(channel).max_decoding_message_size(MAX_BYTES))
}

#[derive(Debug, thiserror::Error)]
enum BadFile {
    #[error("the file {0:?}, and {1}")]
    Name(String, keyrail_volume::file_name::BadFileName),
    #[error("the file {0} with the mode {1}: write a mode from 0 to 511, which is 0777 in octal")]
    Mode(FileName, i32),
    #[error("{0} both as a file and as a folder: rename one of them")]
    Collision(String),
}

/// Of two files with one path, the last counts.
fn checked(given: Vec<File>) -> Result<Provided, BadFile> {
    let mut files = Provided::new();
    for File {
        path,
        mode,
        contents,
    } in given
    {
        let name: FileName = path.parse().map_err(|fault| BadFile::Name(path, fault))?;
        let mode = match u32::try_from(mode) {
            // Protobuf cannot tell 0 from a mode that was never set.
            Ok(0) => DEFAULT_MODE,
            Ok(mode @ ..=0o777) => mode,
            _ => return Err(BadFile::Mode(name, mode)),
        };
        files.insert(
            name,
            ProvidedFile {
                mode,
                bytes: contents.into(),
            },
        );
    }
    let folders: BTreeSet<_> = files
        .keys()
        .flat_map(|name| name.as_path().ancestors().skip(1))
        .collect();
    match files.keys().find(|name| folders.contains(name.as_path())) {
        Some(both) => Err(BadFile::Collision(both.to_string())),
        None => Ok(files),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_providers_files_stay_inside_the_volume_and_have_plain_modes() {
        for (given, outcome) in [
            (&[("a", 0o600), ("./a", 0o440)][..], "a 440"),
            (&[("a/b", 0)], "a/b 644"),
            (&[("../a", 0o644)], "starts with `..`"),
            (&[("..data/a", 0o644)], "starts with `..`"),
            (&[("/etc/a", 0o644)], "starts with `/`"),
            (&[("", 0o644)], "names no file"),
            (&[("a", 0o4755)], "from 0 to 511"),
            (&[("a", -1)], "from 0 to 511"),
            (
                &[("a", 0), ("a.b", 0), ("a/b/c", 0)],
                "a both as a file and as a folder",
            ),
        ] {
            let files = given.iter().map(|&(path, mode)| File {
                path: path.to_owned(),
                mode,
                contents: vec![1],
            });
            let said = match checked(files.collect()) {
                Ok(files) => files
                    .iter()
                    .map(|(name, file)| format!("{name} {:o}", file.mode))
                    .collect(),
                Err(fault) => fault.to_string(),
            };
            assert!(said.contains(outcome), "{given:?}: {said}");
        }
    }
}
