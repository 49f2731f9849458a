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
use keyrail_volume::DRIVER;
use parking_lot::Mutex;
pub use record::Record;
use record::{Records, Stage};
pub use slot::{Condition, Slot};
use tokio::sync::watch;

use crate::target::{KubeletDir, Target};

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}{}", path.display(), self.fix())]
pub struct StoreError {
    action: &'static str,
    path: PathBuf,
    cause: io::Error,
}

impl StoreError {
    fn of(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self { action, path: path.to_owned(), cause }
    }

    fn fix(&self) -> &'static str {
        match self.cause.kind() {
            io::ErrorKind::PermissionDenied if self.action == "mount" => {
                ". Run csi-node privileged, or set --unprivileged"
            }
            io::ErrorKind::StorageFull => ". Free some space, or raise csi-node's --volume-size-limit",
            io::ErrorKind::NotFound => ". Check that csi-node's --kubelet-dir is mounted from the host",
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
        let records = Records::load(kubelet.plugin_dir(DRIVER).join("volumes"))?;
        let store = Self { kubelet: kubelet.clone(), backing, records, turns: Mutex::default() };
        for record in store.records.all() {
            let path = kubelet.path_of(&record.target);
            // No container has seen a volume whose first publish never ended, and no unpublish may come for it.
            if (record.stage == Stage::Creating || !backing.is_present(&path))
                && let Err(error) = store.remove(&record.target)
            {
                tracing::warn!(%error, "a leftover volume stays");
            }
        }
        Ok(store)
    }

    pub fn slot(self: &Arc<Self>, target: &Target) -> Slot {
        let mut turns = self.turns.lock();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(target).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(target.clone(), Arc::downgrade(&turn));
        Slot::new(self.clone(), target.clone(), turn)
    }

    /// The records of the volumes that have been published.
    pub fn records(&self) -> Vec<Arc<Record>> {
        self.records.all().into_iter().filter(|record| record.stage != Stage::Creating).collect()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.records.changes()
    }

    fn remove(&self, target: &Target) -> Result<(), StoreError> {
        backing::remove(&self.kubelet.path_of(target))?;
        self.records.forget(target)
    }
}
