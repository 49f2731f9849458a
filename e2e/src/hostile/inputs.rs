//! The inputs that a tenant has been seen to hurt others with.

use std::{fs, os::fd::OwnedFd, path::Path, process::Command, time::Duration};

use futures::{StreamExt, stream};
use keyrail_api::{search, secrets_store};
use keyrail_kube::CallError;
use kube::{Client, Config};
use rustix::fs::{CWD, FileType, Mode, OFlags, mkdirat, mknodat, open, openat};
use serde_json::{Map, Value, json};

use super::{Tenant, declaring, odd};
use crate::{
    PodSpec, Process, Workload,
    gate::GATE,
    kinds::{CLAIM, DAEMON_SET, POD_LISTENERS, PROVIDER_CLASS, SECRET},
    text, uid, unique, until,
};

const LIFETIME: &str = "backend.autotls.cert.lifetime";
const LISTENER: (&str, &str) = ("scope", "listener-volume=listener");
/// More do not fit into the 1.5 MiB that etcd takes.
const MOST_ADDRESSES: usize = 24_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Input {
    /// A Pod and a DaemonSet with a time in the year 9999, and a claim with `fieldsV1` 150 deep
    OddFields,
    /// A Secret of 5,000 one-byte keys, in 16 volumes
    ManyKeys,
    /// Folders 20,000 deep in a volume that is being renewed
    DeepTree,
    /// FIFOs in place of a volume's files and new folders
    Fifos,
    /// 180 SecretProviderClasses of 1.4 MB
    UnusedClasses,
    /// 150 volumes with a lifetime of 1 s
    ShortLifetimes,
    /// PodListeners with 12,000 addresses
    ManyAddresses,
    /// 280 volumes of a 1 MB Secret
    LargeCopies,
    /// 40 outside-store volumes that each sync 1 MB
    LargeSyncs,
    /// A listener with the name of another namespace's Service
    ForeignNames,
    /// AdmissionReviews of 1 MB, posted to cluster-gate ten times a second
    Reviews,
    /// 200 SecretSyncs that fetch each second, with templates that make as much as they may
    CostlyTemplates,
    /// 200 SecretSyncs whose provider never answers
    HangingSyncs,
    /// 200 Deployments that follow, by a pattern, 200 Secrets of which one changes without end
    RestlessRolls,
}

impl Tenant {
    /// Sets `input` going, at `percent` of the size above. It goes on until [`Self::withdraw`].
    pub async fn apply(&mut self, input: Input, percent: usize) {
        let scaled = |size: usize| (size * percent).div_ceil(100);
        match input {
            Input::OddFields => self.odd_fields(scaled(150), scaled(1)).await,
            Input::ManyKeys => {
                // Larger, and also more of them.
                for (keys, volumes) in [
                    (scaled(5000), 16.min(scaled(16))),
                    (5000, scaled(16).saturating_sub(16)),
                ] {
                    self.copies(
                        (0..keys)
                            .map(|key| (format!("k{key}"), "x".into()))
                            .collect(),
                        volumes,
                    )
                    .await;
                }
            }
            Input::DeepTree => {
                let (volume, depth) = (self.renewing(1).await.remove(0), scaled(20_000));
                tokio::task::spawn_blocking(move || nest(&volume.join("..set-x"), depth))
                    .await
                    .unwrap();
            }
            Input::Fifos => {
                let volumes = self.renewing(scaled(1)).await;
                self.tasks.spawn(async move {
                    loop {
                        volumes.iter().for_each(|volume| plant_fifos(volume));
                        tokio::time::sleep(Duration::from_millis(2)).await;
                    }
                });
            }
            Input::UnusedClasses => {
                let class = json!({"spec": {"provider": "vault", "parameters": {"objects": "x".repeat(1_400_000)}}});
                let (tenant, text) = (&*self, odd::spell(PROVIDER_CLASS, "NAME", class));
                let create = async |name: String| {
                    let text = text.replacen("NAME", &name, 1);
                    tenant.put_text(PROVIDER_CLASS, &name, &text).await;
                };
                stream::iter(0..scaled(180))
                    .map(|_| unique("unused"))
                    .for_each_concurrent(2, create)
                    .await;
            }
            Input::ShortLifetimes => self.volumes(scaled(150), &[(LIFETIME, "1s")]).await,
            Input::ManyAddresses => {
                let names =
                    (0..scaled(12_000).min(MOST_ADDRESSES)).map(|number| format!("a{number}"));
                self.listeners(names.collect(), scaled(10)).await;
            }
            Input::LargeCopies => {
                self.copies(
                    Map::from_iter([("large".to_owned(), "x".repeat(1_000_000).into())]),
                    scaled(280),
                )
                .await;
            }
            Input::LargeSyncs => self.syncs(scaled(40)).await,
            Input::CostlyTemplates => self.secret_syncs(scaled(200), false).await,
            Input::HangingSyncs => self.secret_syncs(scaled(200), true).await,
            Input::RestlessRolls => self.restless_rolls(scaled(200)).await,
            Input::ForeignNames => {
                self.listeners(vec!["web.other.svc.cluster.local".to_owned()], scaled(10))
                    .await
            }
            Input::Reviews => {
                let gates = Workload::new(&self.sandbox.cluster, GATE);
                let gates =
                    crate::eventually("the gate's Pods", async || Ok(gates.try_pods().await?))
                        .await;
                for gate in gates
                    .into_iter()
                    .filter(crate::is_ready)
                    .cycle()
                    .take(scaled(1))
                {
                    self.tasks.spawn(async move {
                        let review =
                            json!({"request": {"object": "x".repeat(1_000_000)}}).to_string();
                        loop {
                            let _ = post_review(&gate, "/hold", &review).await;
                            tokio::time::sleep(Duration::from_millis(100)).await;
                        }
                    });
                }
            }
        }
    }

    async fn odd_fields(&self, depth: usize, count: usize) {
        for _ in 0..count {
            let mut pod = declaring(PodSpec::new(unique("odd")).inline("tls", &[]));
            pod.manifest["metadata"] = odd::managed(odd::LAST_SECOND, 1);
            let stored = self.put(crate::kinds::POD, &pod.name, pod.manifest).await;
            assert!(
                stored.contains(odd::LAST_SECOND),
                "the API server has dropped the time"
            );
            let (mut claim, mut set) = (odd::claim(), odd::daemon_set());
            claim["metadata"] = odd::managed("2020-01-01T00:00:00Z", depth);
            set["spec"]["template"]["metadata"]["creationTimestamp"] = odd::LAST_SECOND.into();
            let stored = self.put(CLAIM, &unique("odd"), claim).await;
            assert!(
                stored.matches("f:a").count() >= depth,
                "the API server has dropped the fields"
            );
            self.put(DAEMON_SET, &unique("odd"), set).await;
        }
    }

    async fn copies(&mut self, keys: Map<String, Value>, volumes: usize) {
        let (service, class) = (unique("copy"), self.search.clone());
        let labels = json!({search::CLASS: class, "secrets.stackable.tech/service": service});
        self.put(
            SECRET,
            &service,
            json!({"metadata": {"labels": labels}, "stringData": keys}),
        )
        .await;
        self.volumes(
            volumes,
            &[("class", &class), ("scope", &format!("service={service}"))],
        )
        .await;
    }

    /// The directories of volumes that are renewed every second or two.
    async fn renewing(&mut self, count: usize) -> Vec<std::path::PathBuf> {
        let (first, wanted) = (self.mounts.len(), self.mounted() + count);
        self.volumes(count, &[(LIFETIME, "3s")]).await;
        crate::eventually_within(super::TO_CLEAR_UP, "its volumes", async || {
            anyhow::ensure!(self.mounted() >= wanted, "{} are mounted", self.mounted());
            Ok(self.mounts[first..]
                .iter()
                .map(|mount| mount.volume.0.clone())
                .collect())
        })
        .await
    }

    async fn listeners(&mut self, names: Vec<String>, volumes: usize) {
        let addresses = names
            .iter()
            .map(|name| json!({"address": name, "addressType": "Hostname", "ports": {}}));
        let listener = json!({"scope": "Cluster", "ingressAddresses": Vec::from_iter(addresses)});
        let first = self.pods.len();
        self.volumes(volumes, &[LISTENER]).await;
        for name in Vec::from_iter(
            self.pods[first..]
                .iter()
                .map(|pod| format!("pod-{}", uid(pod))),
        ) {
            self.put(
                POD_LISTENERS,
                &name,
                json!({"spec": {"listeners": {"listener": listener}}}),
            )
            .await;
        }
    }

    async fn syncs(&mut self, volumes: usize) {
        let (provider, outside) = (unique("hostile"), tempfile::tempdir().unwrap());
        fs::write(outside.path().join("large"), "x".repeat(1_000_000)).unwrap();
        let (socket, mut command) = (
            Path::new("/var/run/secrets-store-csi-providers").join(format!("{provider}.sock")),
            Command::new("test-provider"),
        );
        command.arg(&socket);
        let process = Process::start(command, &outside.path().join(".log"));
        until("the provider to listen", async || socket.exists()).await;
        let secret = json!({"secretName": provider, "type": "Opaque", "data": [{"key": "large", "objectName": "large"}]});
        let spec = json!({"provider": provider, "parameters": {"store": outside.path()}, "secretObjects": [secret]});
        self.provider = Some((process, outside, socket));
        self.put(PROVIDER_CLASS, &provider, json!({"spec": spec}))
            .await;
        let csi = json!({"driver": secrets_store::DRIVER, "readOnly": true, "volumeAttributes": {"secretProviderClass": provider}});
        self.volumes_of(volumes, secrets_store::DRIVER, |pod, name| {
            pod.volume(name, "csi", csi.clone())
        })
        .await;
    }
}

/// It is made aside, so that no renewal takes it away while it grows.
fn nest(place: &Path, depth: usize) {
    let (aside, flags) = (
        place.with_file_name("nest"),
        OFlags::DIRECTORY | OFlags::CLOEXEC,
    );
    let descend = |folder: OwnedFd, _| {
        mkdirat(&folder, "a", Mode::RWXU)
            .and_then(|()| openat(&folder, "a", flags, Mode::empty()))
            .unwrap()
    };
    fs::create_dir(&aside).unwrap();
    drop((0..depth).fold(open(&aside, flags, Mode::empty()).unwrap(), descend));
    fs::rename(aside, place).unwrap();
}

/// In place of the certificate, and of each set's folder that is still empty.
fn plant_fifos(volume: &Path) {
    for entry in fs::read_dir(volume).into_iter().flatten().flatten() {
        let is_new_set = entry.file_name().to_string_lossy().starts_with("..set-")
            && fs::remove_dir(entry.path()).is_ok();
        let is_leaf = entry.file_name() == "tls.crt"
            && entry.path().is_symlink()
            && fs::remove_file(entry.path()).is_ok();
        if is_new_set || is_leaf {
            let _ = mknodat(CWD, entry.path(), FileType::Fifo, Mode::RWXU, 0);
        }
    }
}

/// Posts to one of cluster-gate's Pods, as any Pod could.
pub async fn post_review(gate: &Value, path: &str, review: &str) -> Result<String, CallError> {
    let ports = gate["spec"]["containers"][0]["ports"].as_array().unwrap();
    let https = ports.iter().find(|port| port["name"] == "https").unwrap();
    let (host, port) = (text(&gate["status"]["podIP"]), &https["containerPort"]);
    let address = format!("https://{host}:{port}");
    let mut config = Config::new(address.parse().unwrap());
    (config.accept_invalid_certs, config.default_retry) = (true, false);
    let mut request = kube::core::Request::new(path)
        .create(&Default::default(), review.into())
        .unwrap();
    *request.uri_mut() = path.parse().unwrap();
    keyrail_kube::call(Client::try_from(config)?.request_text(request)).await
}
