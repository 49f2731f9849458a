//! A tenant with ordinary rights in one namespace, who tries to hurt its neighbours. Tests, chaos
//! and the benchmark share it. Every call is tried until the API server answers, so that it also
//! works among faults.

mod inputs;
mod odd;
mod syncs;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures::{StreamExt, stream};
use keyrail_kube::{CallError, json::prune_and_parse};
use kube::{
    Client,
    api::{DeleteParams, PostParams},
};
use serde_json::{Value, json};
use tokio::task::JoinSet;

pub use self::inputs::{Input, post_review};
use crate::{
    FakeNode, Mount, Objects, Options, PodSpec, Process, Sandbox, eventually, eventually_within,
    gate::gated_sandbox,
    kinds::{Kind, POD},
    unique,
};

const KUBELET: &str = "/var/lib/kubelet";
const VOLUMES_IN_A_POD: usize = 50;
/// The kubelet's own pauses between calls that fail.
const PAUSES: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(120));
const INTERNAL_ERRORS: u32 = 12;
const TO_CLEAR_UP: Duration = Duration::from_secs(600);

pub struct Tenant {
    /// Its Pods, for a test that looks at their Events.
    pub pods: Vec<Value>,
    pub mounts: Vec<Mount>,
    /// The name, kubelet directory and socket of its fake node, if it is not on `node1`.
    fake_node: Option<(String, PathBuf, PathBuf)>,
    /// A k8sSearch class that looks in the Pod's namespace.
    search: String,
    mounted: Arc<AtomicUsize>,
    tasks: JoinSet<()>,
    provider: Option<(Process, tempfile::TempDir, PathBuf)>,
    /// The folders that its providers' DaemonSets serve.
    stores: Vec<tempfile::TempDir>,
    /// What it has asked for since it last cleared up. To list them could take gigabytes.
    made: Mutex<Vec<(Objects, String)>>,
    /// Without retries: the API server works on an object for minutes after its 504, and each
    /// copy would cost it as much.
    client: Client,
    pub sandbox: Sandbox,
}

/// A Pod on `node1` that declares volumes and mounts none, so that the kubelet leaves their calls
/// to us.
pub fn declaring(mut pod: PodSpec) -> PodSpec {
    pod.manifest["spec"]["containers"][0]["volumeMounts"] = json!([]);
    pod.on("node1")
}

/// One of the volumes of such a Pod, on the socket of the csi-node that is installed.
pub fn mount_on_node1(pod: &Value, volume: &str, driver: &str) -> Mount {
    Mount::new(
        Path::new(KUBELET),
        &Path::new(KUBELET).join(format!("plugins/{driver}/csi.sock")),
        pod,
        volume,
    )
}

/// Does what the kubelet would, or the Pod's directory would stay.
pub async fn take_down(mount: &Mount) {
    eventually_within(TO_CLEAR_UP, "an unpublish", async || {
        Ok(mount.try_unpublish().await?)
    })
    .await;
    let _ = fs::remove_dir(mount.volume.0.parent().unwrap());
}

impl Tenant {
    pub async fn new() -> Self {
        Self::within(gated_sandbox().await).await
    }

    /// One whose volumes are on `node`, and so spare the installed csi-node.
    pub async fn on(node: &FakeNode) -> Self {
        let place = (node.name.clone(), node.root.path().into(), node.socket());
        Self {
            fake_node: Some(place),
            ..Self::within(Sandbox::new().await).await
        }
    }

    async fn within(sandbox: Sandbox) -> Self {
        let search = sandbox
            .class(json!({"backend": {"k8sSearch": {"searchNamespace": {"pod": {}}}}}))
            .await;
        let (pods, mounts, mounted, tasks, provider, made) = Default::default();
        Self {
            pods,
            mounts,
            fake_node: None,
            search,
            mounted,
            tasks,
            provider,
            stores: Vec::new(),
            made,
            client: sandbox.cluster.client_without_retries(),
            sandbox,
        }
    }

    /// How many of its volumes have been published.
    pub fn mounted(&self) -> usize {
        self.mounted.load(Ordering::Relaxed)
    }

    /// Takes back all that it has done.
    pub async fn withdraw(&mut self) {
        self.tasks.shutdown().await;
        let at_once = DeleteParams::default().grace_period(0);
        stream::iter(&self.mounts)
            .for_each_concurrent(8, take_down)
            .await;
        let made = std::mem::take(&mut *self.made.lock().unwrap());
        let delete = async |(objects, name): &(Objects, String)| {
            eventually_within(TO_CLEAR_UP, "a deletion", async || {
                Ok(objects.try_delete(name, &at_once).await?)
            })
            .await;
        };
        stream::iter(&made).for_each_concurrent(2, delete).await;
        if let Some((_, _, socket)) = self.provider.take() {
            let _ = fs::remove_file(socket);
        }
        (self.pods, self.mounts, self.mounted) = Default::default();
    }

    /// Creates an object from text, which may be deeper than a `Value` can be. An error is the API
    /// server's refusal.
    async fn try_put(
        &self,
        kind: Kind,
        is_namespaced: bool,
        name: &str,
        text: String,
    ) -> Result<String, CallError> {
        let objects = if is_namespaced {
            self.sandbox.objects(kind)
        } else {
            self.sandbox.cluster.all(kind)
        };
        self.made
            .lock()
            .unwrap()
            .push((objects.clone(), name.to_owned()));
        let send = async |request| {
            self.client
                .request_text(request)
                .await
                .map_err(CallError::from)
        };
        let mut internal_errors = 0;
        eventually(&format!("an answer about {} {name}", kind.1), async || {
            match send(
                objects
                    .request
                    .create(&PostParams::default(), text.clone().into())?,
            )
            .await
            {
                Err(error) if error.is_conflict() => Ok(Ok(send(
                    objects.request.get(name, &Default::default())?,
                )
                .await?)),
                // It may be starting, or this may be its way to refuse an odd object.
                Err(error @ CallError::Status { code: 500, .. }) => {
                    internal_errors += 1;
                    if internal_errors < INTERNAL_ERRORS {
                        Err(error.into())
                    } else {
                        Ok(Err(error))
                    }
                }
                // It can run out of time while it lists all that is wrong with an odd object.
                Err(error @ CallError::Status { code: 504, .. }) => Ok(Err(error)),
                Err(error) if error.is_outage() => Err(error.into()),
                answer => Ok(answer),
            }
        })
        .await
    }

    async fn put(&self, kind: Kind, name: &str, object: Value) -> String {
        self.put_text(kind, name, &odd::spell(kind, name, object))
            .await
    }

    /// For an object that the API server has no reason to refuse.
    async fn put_text(&self, kind: Kind, name: &str, text: &str) -> String {
        eventually(&format!("{} {name}", kind.1), async || {
            match self.try_put(kind, true, name, text.to_owned()).await {
                Err(error) if error.is_outage() => Err(error.into()),
                answer => Ok(answer),
            }
        })
        .await
        .unwrap_or_else(|error| panic!("the API server refused {} {name}: {error}", kind.1))
    }

    async fn put_pod(&mut self, pod: PodSpec) -> Value {
        let pod: Value =
            prune_and_parse(self.put(POD, &pod.name, pod.manifest).await.into()).unwrap();
        self.pods.push(pod.clone());
        pod
    }

    /// Asks for `count` volumes with these options.
    async fn volumes(&mut self, count: usize, options: Options<'_>) {
        self.volumes_of(count, keyrail_volume::DRIVER, |pod, name| {
            pod.inline(name, options)
        })
        .await;
    }

    async fn volumes_of(
        &mut self,
        count: usize,
        driver: &str,
        add: impl Fn(PodSpec, &str) -> PodSpec,
    ) {
        let names: Vec<_> = (0..count).map(|number| format!("v{number}")).collect();
        for names in names.chunks(VOLUMES_IN_A_POD) {
            let pod = PodSpec::new(unique("hostile")).with_listener();
            let mut pod = declaring(names.iter().fold(pod, |pod, name| add(pod, name)));
            if let Some((node, ..)) = &self.fake_node {
                pod = pod.on(node);
            }
            let pod = self.put_pod(pod).await;
            for name in names {
                let mut mount = match &self.fake_node {
                    Some((_, kubelet, socket)) => Mount::new(kubelet, socket, &pod, name),
                    None => mount_on_node1(&pod, name, driver),
                };
                mount.request.readonly = driver != keyrail_volume::DRIVER;
                self.mounts.push(mount.clone());
                self.tasks
                    .spawn(publish_in_the_end(mount, self.mounted.clone()));
            }
        }
    }
}

async fn publish_in_the_end(mount: Mount, mounted: Arc<AtomicUsize>) {
    let mut pause = PAUSES.0;
    // The kubelet removes the directories of a Pod that it has not heard of yet.
    while fs::create_dir_all(mount.volume.0.parent().unwrap()).is_err()
        || mount.try_publish().await.is_err()
    {
        tokio::time::sleep(pause).await;
        pause = PAUSES.1.min(pause * 2);
    }
    mounted.fetch_add(1, Ordering::Relaxed);
}
