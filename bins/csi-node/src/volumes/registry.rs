//! All volumes of one driver.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
};

use keyrail_fair::Budget;
use keyrail_node::kubelet::{KubeletDir, Target};
use keyrail_pki::Certificate;
use keyrail_volume::file_name::FileName;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    backing::{self, Backing},
    error::{DRAIN_FIRST, VolumeError},
    files::{inspect, issued},
    lock::VolumeLock,
    mount_point::is_mount_point,
    opens::Opens,
    record::{BOOT, Record, Stage},
    records::Records,
    space::Space,
};

pub struct Volumes {
    pub(super) kubelet: KubeletDir,
    pub(super) backing: Backing,
    pub(super) records: Records,
    pub(super) space: Space,
    pub(super) opens: Opens,
    /// The targets that a call is working on.
    locks: Mutex<HashMap<Target, Weak<VolumeLock>>>,
}

impl Volumes {
    /// Reads the records, and clears up after the process that left them. Each driver has its own.
    pub fn open(
        driver: &str,
        kubelet: &KubeletDir,
        backing: Backing,
        budget: &Budget,
    ) -> Result<Self, VolumeError> {
        let records = Records::load(kubelet.plugin_dir(driver).join("volumes"))?;
        let volumes = Self {
            kubelet: kubelet.clone(),
            backing,
            records,
            space: Space::new(budget.clone()),
            opens: Opens::default(),
            locks: Mutex::default(),
        };
        for record in volumes.records.all() {
            volumes.space.note(&record);
            let path = kubelet.path_of(&record.target);
            // No container has seen a volume whose first publish never ended, and no unpublish
            // may come for it. One on disk outlives a boot, and may have expired or been torn
            // since. The kubelet asks for it again.
            if (record.stage == Stage::Creating
                || record.boot != *BOOT
                || !backing.is_present(&path))
                && let Err(error) = volumes.remove(&record.target)
            {
                tracing::warn!(%error, "a leftover volume stays");
            }
        }
        for stored in volumes.records() {
            let mut record = Record::clone(&stored);
            issued::watch_again(
                &kubelet.path_of(&record.target),
                &mut record,
                &volumes.opens,
            );
            if record != *stored {
                volumes.records.save(record)?;
            }
        }
        Ok(volumes)
    }

    /// The volumes whose files have been opened, and whose records do not say so yet.
    pub fn opened(&self) -> HashSet<Target> {
        self.opens.opened()
    }

    /// Fails if this process could not remove the volumes that an earlier one made.
    pub fn check_removable(&self) -> Result<(), String> {
        let is_mounted =
            |record: &Arc<Record>| is_mount_point(&self.kubelet.path_of(&record.target));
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

    pub(super) fn lock_of(&self, target: &Target) -> Arc<VolumeLock> {
        let mut locks = self.locks.lock();
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| lock.strong_count() > 0);
        }
        let lock = locks
            .get(target)
            .and_then(Weak::upgrade)
            .unwrap_or_default();
        locks.insert(target.clone(), Arc::downgrade(&lock));
        lock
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

    /// The certificate that a volume's file holds now. This blocks, for a bounded time.
    pub fn leaf(&self, target: &Target, name: &FileName) -> Option<Certificate> {
        inspect::leaf(&self.kubelet.path_of(target), name)
    }

    /// The records that could not be written or removed since the last call, each with the cause.
    pub fn take_disk_faults(&self) -> Vec<(Arc<Record>, String)> {
        self.records.take_faults()
    }

    pub(super) fn forget(&self, target: &Target) -> Result<(), VolumeError> {
        self.space.release(target);
        self.opens.forget(target);
        self.records.forget(target)
    }

    pub(super) fn remove(&self, target: &Target) -> Result<(), VolumeError> {
        backing::remove(&self.kubelet.path_of(target))?;
        self.forget(target)
    }
}
