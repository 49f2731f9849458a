//! The installed Keyrail, on loan to a test that runs alone.

use std::{
    collections::HashMap,
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::Duration,
};

use futures::future::join_all;
use serde_json::{Value, json};

use crate::{
    Cluster, Objects, PodLogs, SYSTEM, Workload, cluster::tidy_up, kinds::Kind, kubectl, state_file,
};

/// Far less than the time for which the kubelet keeps even a short-lived Pod's log.
const LOOK_FOR_LOGS_EVERY: Duration = Duration::from_millis(250);

/// Dropping this puts back each workload's replicas, image and variables and the objects that it
/// was told to keep, also after a panic, and waits for the Pods. It then fails the test if any of
/// Keyrail's Pods has logged a secret, including those that have gone meanwhile.
pub struct Installation {
    pub cluster: Cluster,
    /// By workload.
    settings: HashMap<String, Value>,
    kept: Vec<Kept>,
    /// The thread ends when the sender is dropped.
    logs: Option<(mpsc::Sender<()>, JoinHandle<PodLogs>)>,
}

struct Kept {
    kind: Kind,
    is_namespaced: bool,
    name: String,
    object: Option<Value>,
}

impl Installation {
    pub async fn borrow() -> Self {
        let (cluster, mut settings) = (Cluster::as_admin().await, HashMap::new());
        for workload in Workload::all(&cluster).await {
            settings.insert(workload.name.clone(), workload.settings().await);
        }
        let (stop, stopped) = mpsc::channel();
        let follower = thread::spawn(move || {
            let mut logs = PodLogs::default();
            logs.follow("");
            while stopped.recv_timeout(LOOK_FOR_LOGS_EVERY) == Err(RecvTimeoutError::Timeout) {
                logs.follow("");
            }
            logs
        });
        Self {
            cluster,
            settings,
            kept: Vec::new(),
            logs: Some((stop, follower)),
        }
    }

    pub fn workload(&self, name: &str) -> Workload {
        Workload::new(&self.cluster, name)
    }

    /// Rolls a workload to the image and variables that it had at first, and waits for it.
    pub async fn roll_back(&self, workload: &Workload) {
        let settings = self.settings[&workload.name].clone();
        workload.roll_to(settings).await;
    }

    pub async fn until_settled(&self) {
        let workloads = Workload::all(&self.cluster).await;
        join_all(workloads.iter().map(Workload::until_settled)).await;
    }

    /// Notes a cluster-wide object, or its absence, before the test changes that.
    pub async fn keep(&mut self, kind: Kind, name: &str) {
        self.note(kind, false, name).await;
    }

    /// The same for an object in Keyrail's namespace.
    pub async fn keep_namespaced(&mut self, kind: Kind, name: &str) {
        self.note(kind, true, name).await;
    }

    async fn note(&mut self, kind: Kind, is_namespaced: bool, name: &str) {
        let mut kept = Kept {
            kind,
            is_namespaced,
            name: name.to_owned(),
            object: None,
        };
        kept.object = kept.read(&self.cluster).await;
        self.kept.push(kept);
    }

    /// Puts back the kept objects now, for a test that goes on with them.
    pub async fn restore_objects(&self) {
        for kept in &self.kept {
            kept.restore(&self.cluster).await;
        }
    }

    /// Applies the dev overlay as `cargo xtask up` does.
    pub fn apply_overlay() -> anyhow::Result<String> {
        Self::apply(&format!("-k {}", state_file("kustomize").display()))
    }

    pub fn apply(manifests: &str) -> anyhow::Result<String> {
        kubectl(&format!(
            "apply --server-side --force-conflicts --field-manager=xtask {manifests}"
        ))
    }
}

impl Kept {
    fn objects(&self, cluster: &Cluster) -> Objects {
        match self.is_namespaced {
            true => cluster.within(SYSTEM, self.kind),
            false => cluster.all(self.kind),
        }
    }

    /// Without what the API server and the controllers add.
    async fn read(&self, cluster: &Cluster) -> Option<Value> {
        let mut object = match self.objects(cluster).try_get(&self.name).await {
            Err(error) if error.is_not_found() => return None,
            found => found.unwrap(),
        };
        let old = object["metadata"].take();
        object["metadata"] = json!({"labels": old["labels"], "annotations": old["annotations"]});
        object.as_object_mut().unwrap().remove("status");
        Some(object)
    }

    async fn restore(&self, cluster: &Cluster) {
        let (objects, name) = (self.objects(cluster), &self.name);
        crate::eventually(&format!("{name} to be as it was"), async || {
            let Some(mut wanted) = self.object.clone() else {
                objects.destroy(name).await;
                return Ok(());
            };
            match self.read(cluster).await {
                Some(object) if object == wanted => {}
                Some(_) => {
                    wanted["metadata"]["name"] = name.as_str().into();
                    wanted["metadata"]["resourceVersion"] =
                        objects.try_get(name).await?["metadata"]["resourceVersion"].take();
                    let replaced = objects.try_replace(wanted).await;
                    // A field that cannot be changed. The next attempt creates the object.
                    if let Err(keyrail_kube::CallError::Status { code: 422, .. }) = replaced {
                        objects.destroy(name).await;
                    }
                    replaced?;
                }
                None => drop(objects.try_create(name, wanted).await?),
            }
            Ok(())
        })
        .await;
    }
}

impl Drop for Installation {
    fn drop(&mut self) {
        let (settings, kept, mut is_restored) = (&self.settings, &self.kept, false);
        tidy_up(async |cluster| {
            for kept in kept {
                kept.restore(&cluster).await;
            }
            if Workload::all(&cluster).await.len() < settings.len() {
                Self::apply_overlay().unwrap();
            }
            let restore = async |(name, settings): (&String, &Value)| {
                let workload = Workload::new(&cluster, name);
                let patch = json!({"spec": settings});
                workload.controllers().patch(name, patch).await;
                workload.until_settled().await;
            };
            join_all(settings.iter().map(restore)).await;
            is_restored = true;
        });
        let (stop, follower) = self.logs.take().unwrap();
        drop(stop);
        if !thread::panicking() {
            assert!(is_restored, "the installation could not be restored");
            follower.join().unwrap().assert_no_leak(&[]);
        }
    }
}
