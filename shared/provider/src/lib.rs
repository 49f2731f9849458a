//! Calls provider plugins. Each call has a connection of its own, so that none waits behind
//! another.

#![warn(missing_docs)]

mod credentials;
mod files;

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
    MountResponse, VersionRequest, csi_driver_provider_client::CsiDriverProviderClient,
};
use keyrail_runtime::clock;
use keyrail_volume::{Notice, ObjectName, Reason};
use tokio::time::{Instant, timeout};
use tonic::{
    Code,
    transport::{Channel, Endpoint, Uri},
};

pub use self::{
    credentials::{Caller, TOKENS},
    files::{Provided, ProvidedFile, inputs, read},
};

/// Where providers put their sockets, as a flag's default.
pub const DIRECTORIES: &str =
    "/etc/kubernetes/secrets-store-csi-providers,/var/run/secrets-store-csi-providers";
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
const LONGEST_MESSAGE: usize = 1500;

type Client = CsiDriverProviderClient<Channel>;

/// The providers of one node.
pub struct Providers {
    /// For messages.
    pub node: ObjectName,
    /// Where their sockets are.
    pub directories: Vec<PathBuf>,
    /// How long one may take.
    pub timeout: Duration,
    /// How much one may give.
    pub most_bytes: usize,
}

/// A folder for a provider that writes the files itself.
pub struct Inbox {
    /// As this process has it.
    pub path: PathBuf,
    /// As the provider has it.
    pub on_node: PathBuf,
}

/// What a class gives.
pub struct Fetched {
    /// The provider's files, and those that the class makes from them.
    pub files: Provided,
    /// The version of each of the store's objects.
    pub objects: BTreeMap<String, String>,
    /// Whether to put the files behind `..data`. False if the provider wrote them itself, since
    /// their readers then expect plain files.
    pub wants_links: bool,
}

impl Providers {
    /// `what` completes "provider … on node …".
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

    /// Calls the provider once. `inbox` is awaited only if the provider listens.
    pub async fn fetch(
        &self,
        class: &Class,
        caller: &Caller<'_>,
        inbox: impl Future<Output = Result<Inbox, Notice>>,
    ) -> Result<Fetched, Notice> {
        let failed = |what: String| {
            let what = credentials::redact(&what, caller.attributes, caller.secrets);
            let what = &what[..what.floor_char_boundary(LONGEST_MESSAGE)];
            self.notice(Reason::ProviderFailed, &class.provider, what)
        };
        let mut client = self.connect(&class.provider).await?;
        let (inbox, limit) = (inbox.await?, self.timeout);
        let mut request =
            tonic::Request::new(credentials::mount_request(caller, class, &inbox.on_node));
        request.set_timeout(limit);
        let started = Instant::now();
        let MountResponse {
            object_version,
            error,
            files,
        } = match client.mount(request).await {
            Ok(response) => response.into_inner(),
            Err(status) if status.code() == Code::Cancelled && started.elapsed() >= limit => {
                let what = format_args!(
                    "gave no answer in {limit:?}: check its log, and its way to the store"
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
            true => files::checked(files).map_err(|fault| failed(format!("gave {fault}")))?,
            false => {
                let most_bytes = self.most_bytes;
                let found = clock::blocking(move || read(&inbox.path, most_bytes)).await;
                let found = found.unwrap_or_else(|error| Err(std::io::Error::other(error)));
                found.map_err(|error| failed(format!("wrote unusable files: {error}")))?
            }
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
            files: shaped(files, class).await?,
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
                Some(client) => return Ok(client.max_decoding_message_size(self.most_bytes)),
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

    /// Those of `sockets` whose provider is alive.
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

async fn shaped(files: Provided, class: &Class) -> Result<Provided, Notice> {
    if class.shape.is_empty() {
        return Ok(files);
    }
    let shape = class.shape.clone();
    let shaped = clock::blocking(move || files::shaped(files, &shape)).await;
    shaped
        .unwrap_or_else(|error| Err(error.to_string()))
        .map_err(|fault| {
            Notice::new(
                Reason::TemplateFailed,
                format_args!("SecretProviderClass {}: {fault}", class.name),
            )
        })
}

async fn dial(socket: &Path) -> Option<Client> {
    let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display())).ok()?;
    // Some providers insist on this authority.
    let endpoint = endpoint.origin(Uri::from_static("http://localhost"));
    let channel = timeout(PROBE_TIMEOUT, endpoint.connect())
        .await
        .ok()?
        .ok()?;
    Some(Client::new(channel))
}

/// Whether two faults differ only in such words as a request's id, which stores put into their errors.
pub fn is_same_fault(one: &str, other: &str) -> bool {
    let without_ids = |message: &str| {
        let words = message.split_whitespace();
        String::from_iter(words.filter(|word| !word.contains(|c: char| c.is_ascii_digit())))
    };
    without_ids(one) == without_ids(other)
}
