use std::{fs, os::unix::fs::PermissionsExt};

use tempfile::TempDir;

use crate::PodSpec;

/// Shows which Pods' containers have ever run, also after the Pods and their Events are gone.
pub struct Starts(TempDir);

impl Starts {
    #[expect(clippy::new_without_default, reason = "it makes a directory")]
    pub fn new() -> Self {
        let directory = TempDir::new_in("/run").unwrap();
        fs::set_permissions(&directory, PermissionsExt::from_mode(0o777)).unwrap();
        Self(directory)
    }

    /// For Pods to leave more in.
    pub fn directory(&self) -> &std::path::Path {
        self.0.path()
    }

    pub fn note(&self, pod: PodSpec) -> PodSpec {
        pod.sharing(self.0.path())
            .running("touch /host/$HOSTNAME; exec sleep infinity")
    }

    pub fn so_far(&self) -> Vec<String> {
        fs::read_dir(&self.0)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }
}
