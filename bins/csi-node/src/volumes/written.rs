use cap_std::fs::{Dir, MetadataExt};
use keyrail_volume::file_name::FileName;
use serde::{Deserialize, Serialize};

use super::holding::Part;

/// A file as we left it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Written {
    pub name: FileName,
    /// Its length and the time of its last write. A digest would put something of a secret on the
    /// disk.
    stamp: Option<(u64, i64, i64)>,
    /// Set if an open of it counts as a read of that part.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub watched_as: Option<Part>,
}

impl Written {
    pub fn now(volume: &Dir, name: &FileName) -> Self {
        let stamp = volume
            .metadata(name.as_path())
            .ok()
            .map(|file| (file.len(), file.mtime(), file.mtime_nsec()));
        Self {
            name: name.clone(),
            stamp,
            watched_as: None,
        }
    }

    pub fn length(&self) -> u64 {
        self.stamp.map_or(0, |(length, ..)| length)
    }

    /// Whether the file is there, as we left it.
    pub fn is_unchanged(&self, volume: &Dir) -> bool {
        self.stamp.is_some() && Self::now(volume, &self.name).stamp == self.stamp
    }

    pub fn was_changed(&self, volume: &Dir) -> bool {
        let now = Self::now(volume, &self.name);
        self.stamp.is_some() && now.stamp.is_some() && now.stamp != self.stamp
    }
}
