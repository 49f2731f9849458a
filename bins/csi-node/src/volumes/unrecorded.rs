//! Finds the volumes that are mounted and have no record.

use std::{fs, os::unix::fs::MetadataExt, path::Path, sync::Arc};

use keyrail_node::kubelet::Target;
use keyrail_runtime::clock;
use keyrail_volume::{DRIVER, Uid};
use serde::Deserialize;

use super::{record::Mount, registry::Volumes};

const SET_GROUP_ID: u32 = 0o2000;

/// The kubelet's own note beside each mount, which is out of the Pod's reach.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeData {
    pub driver_name: String,
    volume_handle: String,
}

impl VolumeData {
    /// `directory` is the parent of the volume's mount point.
    pub fn read(directory: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(directory.join("vol_data.json")).ok()?).ok()
    }
}

impl Volumes {
    pub async fn unrecorded(self: &Arc<Self>, pod: &Uid) -> Vec<Mount> {
        let (volumes, pod) = (self.clone(), pod.clone());
        let find = move || {
            let entries = fs::read_dir(volumes.kubelet.volumes_of(&pod))
                .into_iter()
                .flatten()
                .flatten();
            let directories = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
            directories
                .filter_map(|directory| {
                    volumes.mount_without_record(Target {
                        pod: pod.clone(),
                        directory,
                    })
                })
                .collect()
        };
        clock::blocking(find).await.unwrap_or_default()
    }

    fn mount_without_record(&self, target: Target) -> Option<Mount> {
        let path = self.kubelet.path_of(&target);
        if self.records.get(&target).is_some() || !self.backing.is_present(&path) {
            return None;
        }
        let volume_id = match path.parent().and_then(VolumeData::read) {
            Some(note) => (note.driver_name == DRIVER).then_some(note.volume_handle)?,
            // Whatever lost our record may have lost this too.
            None => target.directory.to_string(),
        };
        let folder = fs::metadata(&path).ok()?;
        Some(Mount {
            target,
            volume_id,
            group: (folder.mode() & SET_GROUP_ID != 0).then(|| folder.gid()),
        })
    }
}
