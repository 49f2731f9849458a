//! The volumes whose sockets this node serves.
//!
//! Nothing is stored. After a restart, the Pods and their directories say what is to be served.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_api::summary::{Sighting, VolumeReport, VolumeSummary};
use keyrail_node::{
    kubelet::{KubeletDir, Target},
    reports::certificate_summary,
};
use keyrail_runtime::Pages;
use keyrail_volume::{Notice, PodId, Reason, options::Renewal};
use parking_lot::{Mutex, RwLock};
use tokio::net::UnixListener;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    context::Context,
    directory::{self, DirectoryError},
    endpoint::Endpoint,
    identity::Identity,
    renewal, trouble,
};

const ADOPT_EVERY: Duration = Duration::from_secs(5);

pub struct Volumes {
    context: Arc<Context>,
    kubelet: KubeletDir,
    served: RwLock<HashMap<Target, (Arc<Volume>, Endpoint)>>,
    /// Held while a directory is looked at and changed, so that none is served after its removal.
    changing: Mutex<()>,
}

/// An identity that is kept current until this is dropped.
pub struct Volume {
    pub identity: Arc<Identity>,
    _renewal: AbortOnDropHandle<()>,
}

impl Volumes {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            kubelet: context.node.kubelet.clone(),
            context,
            served: RwLock::default(),
            changing: Mutex::default(),
        }
    }

    /// The volume that is served there, or else a new one that is not served yet.
    pub fn get_or_start(&self, pod: &PodId, target: &Target) -> Arc<Volume> {
        let served = self
            .served
            .read()
            .get(target)
            .map(|(volume, _)| volume.clone());
        served.unwrap_or_else(|| self.start(pod, target, false))
    }

    pub fn is_served(&self, target: &Target) -> bool {
        self.served.read().contains_key(target)
    }

    pub fn identities(&self) -> Vec<Arc<Identity>> {
        let served = self.served.read();
        served
            .values()
            .map(|(volume, _)| volume.identity.clone())
            .collect()
    }

    /// Makes the directory and serves its socket, unless that is done already. This blocks.
    pub fn add(&self, target: &Target, volume: Arc<Volume>) -> Result<(), DirectoryError> {
        let (_changing, path) = (self.changing.lock(), self.kubelet.path_of(target));
        if self.is_served(target) && path.exists() {
            return Ok(());
        }
        let is_new = !path.exists();
        directory::create(&path)?;
        let served = self.serve(target, || volume);
        // No unpublish follows a first publish that has failed.
        if served.is_err() && is_new {
            let _ = directory::remove(&path);
        }
        served
    }

    /// Ends the volume's connections, forgets its key, and removes its directory. This blocks.
    pub fn remove(&self, target: &Target) -> Result<(), DirectoryError> {
        let _changing = self.changing.lock();
        self.served.write().remove(target);
        directory::remove(&self.kubelet.path_of(target))
    }

    /// Serves the volumes that an earlier process published. It never ends, since a Pod may be
    /// readable, or a disk writable, only later.
    pub async fn adopt(self: Arc<Self>) {
        self.context.node.pods.until_loaded().await;
        loop {
            let volumes = self.clone();
            let _ = tokio::task::spawn_blocking(move || {
                volumes.forget_removed();
                volumes.adopt_all();
            })
            .await;
            tokio::time::sleep(ADOPT_EVERY).await;
        }
    }

    /// No unpublish comes for a volume whose directory someone has removed by hand.
    fn forget_removed(&self) {
        let _changing = self.changing.lock();
        let targets = Vec::from_iter(self.served.read().keys().cloned());
        for target in targets {
            if let Ok(false) = self.kubelet.path_of(&target).try_exists() {
                self.served.write().remove(&target);
            }
        }
    }

    fn adopt_all(&self) {
        for pod in self
            .context
            .node
            .pods
            .all()
            .iter()
            .filter(|pod| !pod.is_finished)
        {
            for volume in pod.sockets.iter().map(|it| &it.name) {
                let target = Target {
                    pod: pod.id.uid.clone(),
                    directory: volume.clone(),
                };
                let _changing = self.changing.lock();
                if self.is_served(&target) || !self.kubelet.path_of(&target).exists() {
                    continue;
                }
                match self.serve(&target, || self.start(&pod.id, &target, true)) {
                    Ok(()) => tracing::info!(pod = %pod.id, %volume, "adopted"),
                    Err(error) => {
                        let notice = Notice::new(
                            Reason::NotAdopted,
                            format_args!("its socket is not served: {error}"),
                        );
                        self.context.node.events.warn(&pod.id, volume, &notice);
                    }
                }
            }
        }
    }

    fn start(&self, pod: &PodId, target: &Target, is_in_use: bool) -> Arc<Volume> {
        let identity = Arc::new(Identity::new(self.context.clone(), pod, &target.directory));
        let renewal = tokio::spawn(renewal::run(identity.clone(), is_in_use));
        Arc::new(Volume {
            identity,
            _renewal: AbortOnDropHandle::new(renewal),
        })
    }

    fn serve(
        &self,
        target: &Target,
        volume: impl FnOnce() -> Arc<Volume>,
    ) -> Result<(), DirectoryError> {
        let path = self.kubelet.path_of(target);
        let listener = UnixListener::from_std(directory::listen(&path)?);
        let listener = listener.map_err(|cause| DirectoryError::Write(path, cause))?;
        let volume = volume();
        let endpoint = Endpoint::start(listener, volume.identity.clone());
        self.served
            .write()
            .insert(target.clone(), (volume, endpoint));
        Ok(())
    }

    /// For `kubectl keyrail inspect`, of the Pod with this UID.
    pub fn reports(&self, pod: &str) -> Vec<VolumeReport> {
        let mut identities = self.identities();
        identities.retain(|it| it.pod.uid.as_str() == pod);
        identities.sort_by(|one, other| one.volume.cmp(&other.volume));
        identities.iter().map(|it| report(it)).collect()
    }

    /// The same pages as csi-node's.
    pub fn add_pages(self: &Arc<Self>, pages: &Pages) {
        let (for_reports, for_search) = (self.clone(), self.clone());
        keyrail_node::reports::add_pages(pages, move |pod| for_reports.reports(pod));
        pages.add("certificates", move |hex| {
            let is_it = |it: &Arc<Identity>| {
                report(it)
                    .summary
                    .certificate
                    .is_some_and(|it| it.is_known_by(hex))
            };
            let is_here = for_search.identities().iter().any(is_it);
            serde_json::to_string(&Sighting {
                is_here,
                unknown: 0,
            })
            .unwrap_or_default()
        });
    }
}

fn report(identity: &Identity) -> VolumeReport {
    let state = identity.state.borrow().clone();
    VolumeReport {
        summary: VolumeSummary {
            volume: identity.volume.to_string(),
            class: state.svid.as_ref().map(|svid| svid.class.to_string()),
            renewal: Renewal::InPlace,
            program: None,
            certificate: state
                .svid
                .as_ref()
                .map(|svid| certificate_summary(&svid.leaf)),
            renew_at: state.svid.as_ref().map(|svid| svid.renew_at),
            restart_at: None,
        },
        trouble: trouble::of(&state, Timestamp::now()),
    }
}
