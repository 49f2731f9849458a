//! The log files of Keyrail's Pods, held open so that they outlive their Pods.

use std::{collections::HashMap, fs::File, os::unix::fs::MetadataExt, path::PathBuf};

use crate::{
    leaks::{first_in, leak_in},
    node_files,
};

/// By device and inode, because a rotation gives a file's name to another.
#[derive(Default)]
pub struct PodLogs(HashMap<(u64, u64), (PathBuf, File)>);

impl PodLogs {
    /// Opens the logs that are new, of the Pods whose names begin with `prefix`.
    pub fn follow(&mut self, prefix: &str) {
        for node in ["node1", "node2"] {
            for path in node_files::logs(node, prefix) {
                if let Ok(file) = File::open(&path) {
                    let about = file.metadata().unwrap();
                    let id = (about.dev(), about.ino());
                    self.0.entry(id).or_insert((path, file));
                }
            }
        }
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &File> {
        self.0.values().map(|(_, file)| file)
    }

    pub fn mention(&self, words: &str) -> bool {
        self.files().any(|file| first_in(file, &[words]).is_some())
    }

    /// `more` is what the caller knows to be secret.
    pub fn assert_no_leak(&self, more: &[&str]) {
        assert!(!self.0.is_empty(), "no log of Keyrail's was found");
        for (path, file) in self.0.values() {
            assert_eq!(leak_in(file, more), None, "in {}", path.display());
        }
    }
}
