//! A Pod's life as its kubelet leads it: mount, run until deleted, unmount.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    fmt, fs,
    path::PathBuf,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use keyrail_api::pod::RESTART_ANNOTATION;
use keyrail_csi::{
    NodePublishVolumeRequest, NodeUnpublishVolumeRequest, VolumeCapability,
    node_client::NodeClient,
    volume_capability::{AccessType, MountVolume},
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tonic::{Request, Status, service::Routes};

use crate::{
    api::{Name, timestamp},
    cluster::Cluster,
    machine::Machine,
    volume::Files,
    workload::{VOLUME, Workload},
};

const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// A real kubelet's pause grows to two minutes. That only makes a Pod start later.
const RETRY_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// With the start of the call that is open, if one is.
    Mounting(Option<Instant>),
    Running,
    Unmounting,
    Gone,
}

pub struct Pod {
    pub name: Name,
    pub uid: String,
    pub node: Rc<Machine>,
    pub workload: Rc<Workload>,
    pub phase: Cell<Phase>,
    pub created_at: Instant,
    pub deleted_at: Cell<Option<Instant>>,
    /// The scenario has deleted it, and not Keyrail.
    pub is_unwanted: Cell<bool>,
    /// As its program last read them.
    pub files: RefCell<Option<Rc<Files>>>,
    cluster: Rc<Cluster>,
}

impl Pod {
    pub fn create(cluster: &Rc<Cluster>, workload: &Rc<Workload>, node: &Rc<Machine>) -> Rc<Self> {
        let owner = Name::new("replicasets", workload.namespace, &workload.name);
        let manifest = workload.pod(&cluster.store.get(&owner).unwrap(), &node.name);
        let name = format!("{}-{}", workload.name, cluster.store.version());
        let object = cluster.create("pods", workload.namespace, &name, manifest);
        let pod = Rc::new(Self {
            name: Name::new("pods", workload.namespace, &name),
            uid: object["metadata"]["uid"].as_str().unwrap().to_owned(),
            node: node.clone(),
            workload: workload.clone(),
            phase: Cell::new(Phase::Mounting(None)),
            created_at: Instant::now(),
            deleted_at: Cell::default(),
            is_unwanted: Cell::default(),
            files: RefCell::default(),
            cluster: cluster.clone(),
        });
        tokio::task::spawn_local(pod.clone().live());
        pod
    }

    pub fn delete(&self) {
        self.is_unwanted.set(true);
        let _ = self.cluster.store.delete(&self.name);
    }

    /// The volume's directory.
    pub fn target(&self) -> PathBuf {
        let path = format!("volumes/kubernetes.io~csi/{VOLUME}/mount");
        self.directory().join(path)
    }

    pub fn is_serving(&self) -> bool {
        self.phase.get() == Phase::Running
    }

    pub fn is_of(&self, workload: &Rc<Workload>) -> bool {
        Rc::ptr_eq(&self.workload, workload)
    }

    /// Whether its ReplicaSet still counts it.
    pub fn is_replica(&self) -> bool {
        self.deleted_at.get().is_none()
            && self.object()["metadata"]["ownerReferences"][0]["controller"] == true
    }

    /// Whether an Event has told its owner that its program holds old files.
    pub fn is_reported(&self) -> bool {
        let reasons = ["ProgramOutdated", "ReloadFailed", "FilesChanged"];
        let events = self.cluster.reasons_on(&self.uid);
        events.iter().any(|it| reasons.contains(&it.as_str()))
    }

    pub fn restart_time(&self) -> Option<Timestamp> {
        let object = self.object();
        let mut annotations = object["metadata"]["annotations"].as_object()?.iter();
        let (_, time) = annotations.find(|(key, _)| key.starts_with(RESTART_ANNOTATION))?;
        time.as_str()?.parse().ok()
    }

    fn object(&self) -> Arc<Value> {
        self.cluster.store.get(&self.name).unwrap_or_default()
    }

    fn directory(&self) -> PathBuf {
        self.node.root.join("pods").join(&self.uid)
    }

    async fn live(self: Rc<Self>) {
        tokio::join!(self.mount(), self.until_deleted());
        self.phase.set(Phase::Unmounting);
        let request = NodeUnpublishVolumeRequest {
            volume_id: self.uid.clone(),
            target_path: self.target().display().to_string(),
        };
        let unpublish =
            async |mut csi: NodeClient<_>| csi.node_unpublish_volume(request.clone()).await;
        while self.call(&unpublish).await.is_err() {
            sleep(RETRY_AFTER).await;
        }
        assert!(!self.target().exists(), "{self} has left files behind");
        fs::remove_dir_all(self.directory()).unwrap();
        self.cluster.store.remove(&self.name).unwrap();
        self.phase.set(Phase::Gone);
    }

    async fn until_deleted(&self) {
        let mut changes = self.cluster.store.changes("pods");
        while self.object()["metadata"]["deletionTimestamp"].is_null() {
            changes.changed().await.unwrap();
        }
        self.deleted_at.set(Some(Instant::now()));
    }

    /// A call that is open goes on when the Pod is deleted, as with a real kubelet.
    async fn mount(&self) {
        fs::create_dir_all(self.target().parent().unwrap()).unwrap();
        let publish =
            async |mut csi: NodeClient<_>| csi.node_publish_volume(self.publish_request()).await;
        loop {
            self.phase.set(Phase::Mounting(Some(Instant::now())));
            let outcome = self.call(&publish).await;
            self.phase.set(Phase::Mounting(None));
            match outcome {
                _ if self.deleted_at.get().is_some() => return,
                Ok(_) => break,
                Err(status) => tracing::info!(pod = %self, "not mounted: {}", status.message()),
            }
            sleep(RETRY_AFTER).await;
        }
        let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": timestamp()});
        let status = json!({"status": {"phase": "Running", "conditions": [ready]}});
        self.cluster.store.patch(&self.name, status).unwrap();
        self.phase.set(Phase::Running);
    }

    async fn call<T>(
        &self,
        call: impl AsyncFnOnce(NodeClient<Routes>) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let gone = || Status::unavailable("csi-node is not running");
        let (services, ended) = self.node.csi().ok_or_else(gone)?;
        let answer = ended
            .run_until_cancelled(call(NodeClient::new(services)))
            .await;
        answer.ok_or_else(gone)?
    }

    fn publish_request(&self) -> Request<NodePublishVolumeRequest> {
        let mut context: HashMap<_, _> = serde_json::from_value(self.workload.options()).unwrap();
        for (key, value) in [
            ("ephemeral", "true"),
            ("pod.namespace", &self.name.namespace),
            ("pod.name", &self.name.name),
            ("pod.uid", &self.uid),
        ] {
            context.insert(format!("csi.storage.k8s.io/{key}"), value.to_owned());
        }
        let mut request = Request::new(NodePublishVolumeRequest {
            volume_id: self.uid.clone(),
            target_path: self.target().display().to_string(),
            volume_capability: Some(VolumeCapability {
                access_type: Some(AccessType::Mount(MountVolume::default())),
            }),
            volume_context: context,
            ..NodePublishVolumeRequest::default()
        });
        request.set_timeout(CALL_TIMEOUT);
        request
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pod {} on {}", self.name.name, self.node.name)
    }
}
