//! The memory that volumes take. The kernel charges a tmpfs page to the process that wrote it,
//! which is this one.

use std::{collections::HashMap, io, path::Path};

use keyrail_fair::{Budget, Reservation};
use keyrail_node::kubelet::Target;
use keyrail_volume::file_name::FileName;
use parking_lot::Mutex;

use super::{error::NoSpace, mount_point::is_mount_point, record::Record};

const PAGE: u64 = 4096;
/// An inode, its directory entries, and its line in the record.
const PER_ENTRY: u64 = 2048;
/// A mount, a record and a task.
const PER_VOLUME: u64 = 32 << 10;

/// What one set of files takes, by their names and lengths.
pub fn size_of_set<'a>(files: impl IntoIterator<Item = (&'a FileName, u64)>) -> u64 {
    let entries = |name: &FileName| name.as_path().iter().count() as u64;
    files
        .into_iter()
        .map(|(name, length)| length.next_multiple_of(PAGE) + entries(name) * PER_ENTRY)
        .sum()
}

pub(super) struct Space {
    budget: Budget,
    held: Mutex<HashMap<Target, Held>>,
}

struct Held {
    reservation: Reservation,
    /// The size of all sets written so far that may still be in memory. A Pod can keep old ones
    /// alive, with a link or an open file.
    written: u64,
}

impl Space {
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            held: Mutex::default(),
        }
    }

    /// Counts an existing volume against the budget, even if it does not fit. A repeat does
    /// nothing.
    pub fn note(&self, record: &Record) {
        self.held
            .lock()
            .entry(record.target.clone())
            .or_insert_with(|| {
                let written =
                    2 * size_of_set(record.files.iter().map(|file| (&file.name, file.length())));
                Held {
                    reservation: self
                        .budget
                        .record(record.pod.namespace.as_str(), PER_VOLUME + written),
                    written,
                }
            });
    }

    /// Makes room for a new set of `size`, and for its successor, which is written beside it.
    pub fn reserve(&self, record: &Record, path: &Path, size: u64) -> io::Result<()> {
        let (namespace, used) = (&record.pod.namespace, used(path));
        let nothing = || Held {
            reservation: self.budget.record(namespace.as_str(), 0),
            written: 0,
        };
        let mut all = self.held.lock();
        let held = all.entry(record.target.clone()).or_insert_with(nothing);
        // What the Pod has added is charged to the Pod, so no more can be ours than we wrote.
        let needs = PER_VOLUME + used.min(held.written).max(2 * size);
        let no_space = |over| {
            io::Error::other(NoSpace {
                namespace: namespace.clone(),
                needs,
                over,
            })
        };
        held.reservation.resize(needs).map_err(no_space)?;
        held.written = used.min(held.written) + size;
        Ok(())
    }

    pub fn release(&self, target: &Target) {
        self.held.lock().remove(target);
    }
}

/// The memory that a tmpfs uses. A folder on disk takes no memory.
fn used(path: &Path) -> u64 {
    let tmpfs = is_mount_point(path)
        .then(|| rustix::fs::statvfs(path).ok())
        .flatten();
    // An inode counts as half of `PER_ENTRY`, which leaves room for the layout's own links and
    // folders.
    tmpfs.map_or(0, |it| {
        (it.f_blocks - it.f_bfree) * it.f_frsize + (it.f_files - it.f_ffree) * (PER_ENTRY / 2)
    })
}
