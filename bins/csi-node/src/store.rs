//! The volumes on this node, and the records that say what state each is in.
//!
//! A record is written before its volume is touched, and again when the files are whole. So after
//! a crash at any point, a half-made volume is known for what it is.

mod backing;
mod files;
mod record;
mod slot;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

pub use backing::Backing;
pub use files::{
    Filling,
    provided::{MAX_BYTES, Provided, ProvidedFile},
};
use keyrail_volume::DRIVER;
use parking_lot::Mutex;
pub use record::{Fetch, Record};
use record::{Records, Stage};
pub use slot::{Condition, Filled, Slot};
use tokio::sync::watch;

use crate::target::{KubeletDir, Target};

const DRAIN_FIRST: &str = ". Run csi-node privileged until the node has been drained";

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}{}", path.display(), self.fix())]
pub struct StoreError {
    action: &'static str,
    path: PathBuf,
    cause: io::Error,
}

impl StoreError {
    fn of(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self {
            action,
            path: path.to_owned(),
            cause,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.cause.kind() == io::ErrorKind::NotFound
    }

    fn fix(&self) -> &'static str {
        match self.cause.kind() {
            io::ErrorKind::PermissionDenied if self.action == "mount" => {
                ". Run csi-node privileged, or set --unprivileged"
            }
            io::ErrorKind::PermissionDenied if self.action == "unmount" => DRAIN_FIRST,
            io::ErrorKind::StorageFull => {
                ". Free some space, or raise csi-node's --volume-size-limit"
            }
            io::ErrorKind::NotFound => {
                ". Check that csi-node's --kubelet-dir is mounted from the host"
            }
            _ => "",
        }
    }
}

pub struct Store {
    kubelet: KubeletDir,
    backing: Backing,
    records: Records,
    /// The targets that a call is working on.
    turns: Mutex<HashMap<Target, Weak<slot::Turn>>>,
}

impl Store {
    /// Reads the records, and clears up after the process that left them.
    pub fn open(kubelet: &KubeletDir, backing: Backing) -> Result<Self, StoreError> {
        Self::open_for(DRIVER, kubelet, backing)
    }

    /// Each driver name has records of its own.
    pub fn open_for(
        driver: &str,
        kubelet: &KubeletDir,
        backing: Backing,
    ) -> Result<Self, StoreError> {
        let records = Records::load(kubelet.plugin_dir(driver).join("volumes"))?;
        let store = Self {
            kubelet: kubelet.clone(),
            backing,
            records,
            turns: Mutex::default(),
        };
        for record in store.records.all() {
            let path = kubelet.path_of(&record.target);
            // No container has seen a volume whose first publish never ended, and no unpublish may come for it.
            // One on disk outlives a boot, and may have expired or been torn since. The kubelet asks for it again.
            if (record.stage == Stage::Creating
                || record.boot != *record::BOOT
                || !backing.is_present(&path))
                && let Err(error) = store.remove(&record.target)
            {
                tracing::warn!(%error, "a leftover volume stays");
            }
        }
        Ok(store)
    }

    /// Fails if this process could not remove the volumes that an earlier one made.
    pub fn check_removable(&self) -> Result<(), String> {
        let is_mounted =
            |record: &Arc<Record>| backing::is_mount_point(&self.kubelet.path_of(&record.target));
        let is_stuck =
            matches!(self.backing, Backing::Disk) && self.records.all().iter().any(is_mounted);
        if is_stuck {
            Err(format!(
                "--unprivileged cannot unmount those that are there{DRAIN_FIRST}"
            ))
        } else {
            Ok(())
        }
    }

    pub fn slot(self: &Arc<Self>, target: &Target) -> Slot {
        let mut turns = self.turns.lock();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns
            .get(target)
            .and_then(Weak::upgrade)
            .unwrap_or_default();
        turns.insert(target.clone(), Arc::downgrade(&turn));
        Slot::new(self.clone(), target.clone(), turn)
    }

    /// The records of the volumes that have been published.
    pub fn records(&self) -> Vec<Arc<Record>> {
        self.records
            .all()
            .into_iter()
            .filter(|record| record.stage != Stage::Creating)
            .collect()
    }

    pub fn record(&self, target: &Target) -> Option<Arc<Record>> {
        self.records
            .get(target)
            .filter(|record| record.stage != Stage::Creating)
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.records.changes()
    }

    fn remove(&self, target: &Target) -> Result<(), StoreError> {
        backing::remove(&self.kubelet.path_of(target))?;
        self.records.forget(target)
    }
}
