//! A node with a real csi-node or workload-api, and no kubelet: the test makes the kubelet's calls.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use keyrail_bus::{Bus, Identity};
use keyrail_csi::{
    NodePublishVolumeRequest, NodeUnpublishVolumeRequest, VolumeCapability,
    node_client::NodeClient,
    volume_capability::{AccessType, MountVolume},
};
use keyrail_messages::issue::AUDIENCE;
use keyrail_volume::{DRIVER, keys};
use kube::api::ListParams;
use rustix::mount::{UnmountFlags, unmount};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::task::JoinHandle;
use tonic::{
    Status,
    transport::{Channel, Endpoint},
};

use crate::{
    Cluster, PodSpec, Process, Relay, SYSTEM, Volume,
    cluster::tidy_up,
    has_kubelet,
    kinds::{NODE, POD},
    name, text, uid, unique,
};

pub struct FakeNode {
    pub name: String,
    /// The kubelet's root directory, which also holds csi-node's credentials.
    pub root: TempDir,
    /// What csi-node shows to the API server.
    pub api_token: String,
    /// What it shows to the issuer.
    pub issuer_token: String,
    /// Its only way to the API server.
    pub api: Relay,
    /// A program and arguments that run the driver, such as `unshare --cgroup`.
    pub launcher: Vec<String>,
    pub(crate) bus_url: String,
    /// The driver's binary, and so also its ServiceAccount and its bus identity.
    binary: &'static str,
    driver: Option<Process>,
}

impl FakeNode {
    pub const IP: &str = "192.0.2.7";

    pub async fn start(cluster: &Cluster) -> Self {
        let mut node = Self::without_driver(cluster).await;
        node.start_driver().await;
        node
    }

    /// Creates a Node with nothing on it, and returns the tokens that its csi-node would show to
    /// the API server and the issuer.
    pub async fn register(cluster: &Cluster, name: &str) -> (String, String) {
        Self::register_for("csi-node", cluster, name).await
    }

    async fn register_for(account: &str, cluster: &Cluster, name: &str) -> (String, String) {
        let status = json!({
            "addresses": [{"type": "InternalIP", "address": Self::IP}],
            "conditions": [{"type": "Ready", "status": "True"}],
        });
        cluster
            .all(NODE)
            .create(
                name,
                json!({"spec": {"unschedulable": true}, "status": status}),
            )
            .await;
        // A token names a node only through a Pod on it.
        let stand_in = PodSpec::new(name)
            .on(name)
            .with("serviceAccountName", account);
        let pod = cluster
            .within(SYSTEM, POD)
            .create(name, stand_in.manifest)
            .await;
        let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid(&pod)});
        let for_api = cluster
            .token(account, json!({"boundObjectRef": bound}))
            .await;
        (
            for_api,
            cluster
                .token(
                    account,
                    json!({"boundObjectRef": bound, "audiences": [AUDIENCE]}),
                )
                .await,
        )
    }

    pub async fn without_driver(cluster: &Cluster) -> Self {
        Self::for_binary("csi-node", cluster).await
    }

    /// A node for `binary`, which is not started yet.
    pub async fn for_binary(binary: &'static str, cluster: &Cluster) -> Self {
        let (name, root) = (unique("fake"), TempDir::new().unwrap());
        let (api_token, issuer_token) = Self::register_for(binary, cluster, &name).await;
        let api = Relay::to(cluster.address()).await;
        let kubeconfig = cluster.kubeconfig(&api.address, Some(&api_token));
        fs::write(
            root.path().join("kubeconfig"),
            serde_json::to_string(&kubeconfig).unwrap(),
        )
        .unwrap();
        fs::write(root.path().join("token"), &issuer_token).unwrap();
        cluster
            .copy_secret(SYSTEM, &format!("bus-{binary}"), &root.path().join("bus"))
            .await;
        Self {
            name,
            root,
            api_token,
            issuer_token,
            api,
            launcher: Vec::new(),
            bus_url: cluster.bus_url(),
            binary,
            driver: None,
        }
    }

    /// Starts csi-node, in place of one that runs, and waits until it has its Pods and the bus.
    pub async fn start_driver(&mut self) {
        self.start_driver_with(&[]).await;
    }

    pub async fn start_driver_with(&mut self, flags: &[&str]) {
        let name = self.name.clone();
        self.launch(&[&["--node-name", &name], flags].concat());
        let is_up = |log: String| {
            log.contains("Pods: ready") && log.contains("bus: ready") && self.socket().exists()
        };
        crate::until("csi-node to start", async || is_up(self.driver().log())).await;
    }

    /// Starts csi-node with `flags` beside those that say where things are, and does not wait.
    pub fn launch(&mut self, flags: &[&str]) {
        self.driver = None;
        let _ = fs::remove_file(self.socket());
        let root = self.root.path();
        let mut command = Command::new("env");
        command
            .args(&self.launcher)
            .arg(self.binary)
            .env("KUBECONFIG", root.join("kubeconfig"))
            .args(flags)
            .env("KEYRAIL_BUS_URL", &self.bus_url)
            .env("KEYRAIL_READY_KEYS", "0");
        command
            .arg("--kubelet-dir")
            .arg(root)
            .arg("--token-file")
            .arg(root.join("token"));
        command.arg("--bus-credentials").arg(root.join("bus"));
        command.env("KEYRAIL_UNPRIVILEGED", (!has_kubelet()).to_string());
        self.driver = Some(Process::start(
            command,
            &root.join(unique(self.binary) + ".log"),
        ));
    }

    /// A further connection with its credentials.
    pub async fn bus(&self, cluster: &Cluster) -> Bus {
        let identity = Identity::ALL
            .into_iter()
            .find(|it| it.name() == self.binary);
        crate::bus::connect(cluster, identity.unwrap(), &self.root.path().join("bus")).await
    }

    pub fn driver(&self) -> &Process {
        self.driver.as_ref().unwrap()
    }

    pub fn driver_mut(&mut self) -> &mut Process {
        self.driver.as_mut().unwrap()
    }

    pub fn socket(&self) -> PathBuf {
        let driver = match self.binary {
            "workload-api" => keyrail_api::socket::DRIVER,
            _ => DRIVER,
        };
        self.root.path().join(format!("plugins/{driver}/csi.sock"))
    }

    /// The files of csi-node's volume records.
    pub fn records(&self) -> Vec<PathBuf> {
        fs::read_dir(self.socket().with_file_name("volumes"))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect()
    }

    /// The kubelet's view of one of a Pod's volumes.
    pub fn mount(&self, pod: &Value, volume: &str) -> Mount {
        Mount::new(self.root.path(), &self.socket(), pod, volume)
    }

    pub async fn until_calls_wait(&self, count: usize) {
        let waiting = async || self.driver().metric("keyrail_mounts_waiting").await;
        crate::until(&format!("{count} calls to wait"), async || {
            waiting().await == count as f64
        })
        .await;
    }
}

impl Drop for FakeNode {
    fn drop(&mut self) {
        let log = self
            .driver
            .take()
            .map(|driver| driver.log())
            .unwrap_or_default();
        let table = fs::read_to_string("/proc/self/mounts").unwrap();
        for point in table.lines().filter_map(|line| line.split(' ').nth(1)) {
            if Path::new(point).starts_with(self.root.path()) {
                let _ = unmount(point, UnmountFlags::DETACH);
            }
        }
        let node = &self.name;
        tidy_up(async |cluster| {
            let here = ListParams::default().fields(&format!("spec.nodeName={node}"));
            for pod in cluster.all(POD).try_list(&here).await.unwrap() {
                cluster
                    .within(text(&pod["metadata"]["namespace"]), POD)
                    .delete_now(name(&pod))
                    .await;
            }
            cluster.all(NODE).delete(node).await;
        });
        // So every test that has a node also checks its log, at the highest level.
        let leaks = ["PRIVATE KEY", &self.api_token, &self.issuer_token]
            .iter()
            .any(|secret| log.contains(secret));
        assert!(
            !leaks || std::thread::panicking(),
            "csi-node logged a secret"
        );
    }
}

#[derive(Clone)]
pub struct Mount {
    pub request: NodePublishVolumeRequest,
    pub volume: Volume,
    pub timeout: Duration,
    socket: Arc<Path>,
}

impl Mount {
    pub fn new(kubelet: &Path, socket: &Path, pod: &Value, volume: &str) -> Self {
        let spec = pod["spec"]["volumes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["name"] == volume)
            .unwrap();
        let is_inline = spec["csi"].is_object();
        let mut context = match is_inline {
            true => spec["csi"]["volumeAttributes"].clone(),
            false => spec["ephemeral"]["volumeClaimTemplate"]["metadata"]["annotations"].clone(),
        };
        if !is_inline {
            context[keys::CLAIM_NAME] = format!("{}-{volume}", name(pod)).into();
        }
        for field in ["name", "namespace", "uid"] {
            context[format!("csi.storage.k8s.io/pod.{field}")] = pod["metadata"][field].clone();
        }
        context["csi.storage.k8s.io/ephemeral"] = is_inline.to_string().into();
        // Without root, files can be given to no group but our own.
        let group = pod["spec"]["securityContext"]["fsGroup"].as_u64();
        let group = group.map(|group| {
            if has_kubelet() {
                group
            } else {
                rustix::process::getegid().as_raw().into()
            }
        });
        let mount = MountVolume {
            volume_mount_group: group.map(|group| group.to_string()).unwrap_or_default(),
        };
        let directory = if is_inline {
            volume.to_owned()
        } else {
            format!("pvc-{volume}")
        };
        let target = Volume::under(kubelet, pod, &directory);
        fs::create_dir_all(target.0.parent().unwrap()).unwrap();
        let request = NodePublishVolumeRequest {
            volume_id: format!("{}-{volume}", uid(pod)),
            target_path: target.0.display().to_string(),
            volume_capability: Some(VolumeCapability {
                access_type: Some(AccessType::Mount(mount)),
            }),
            volume_context: serde_json::from_value(context).unwrap(),
            ..Default::default()
        };
        Self {
            request,
            volume: target,
            timeout: Duration::from_secs(120),
            socket: socket.into(),
        }
    }

    pub fn pod_name(&self) -> &str {
        &self.request.volume_context["csi.storage.k8s.io/pod.name"]
    }

    async fn client(&self) -> Result<NodeClient<Channel>, Status> {
        let connected = Endpoint::from_shared(format!("unix://{}", self.socket.display()))
            .unwrap()
            .connect()
            .await;
        connected
            .map(NodeClient::new)
            .map_err(|error| Status::unavailable(error.to_string()))
    }

    pub async fn try_publish(&self) -> Result<(), Status> {
        let mut request = tonic::Request::new(self.request.clone());
        request.set_timeout(self.timeout);
        self.client()
            .await?
            .node_publish_volume(request)
            .await
            .map(drop)
    }

    pub async fn publish(&self) -> Volume {
        self.try_publish().await.unwrap();
        self.volume.clone()
    }

    /// Makes the call, and leaves it open.
    pub fn begin(&self) -> JoinHandle<Result<(), Status>> {
        let mount = self.clone();
        tokio::spawn(async move { mount.try_publish().await })
    }

    pub async fn try_unpublish(&self) -> Result<(), Status> {
        let NodePublishVolumeRequest {
            volume_id,
            target_path,
            ..
        } = self.request.clone();
        self.client()
            .await?
            .node_unpublish_volume(NodeUnpublishVolumeRequest {
                volume_id,
                target_path,
            })
            .await
            .map(drop)
    }

    pub async fn unpublish(&self) {
        self.try_unpublish().await.unwrap();
    }
}
