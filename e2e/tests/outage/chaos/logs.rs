//! Keyrail's logs as the nodes keep them, which needs no API server and includes containers that have ended.

use std::{
    fs,
    path::{Path, PathBuf},
};

use keyrail_e2e::SYSTEM;

use super::faults::daemon;

/// A key, the start of any token, and a panic.
const NEVER_LOGGED: [&str; 3] = ["PRIVATE KEY", "eyJhbGciOi", "stopping on a bug"];

pub fn check() {
    for node in ["node1", "node2"] {
        let pods = entries(format!("/proc/{}/root/var/log/pods", daemon(node).as_raw_nonzero()));
        let is_ours = |pod: &PathBuf| pod.file_name().unwrap().to_string_lossy().starts_with(SYSTEM);
        let logs: Vec<_> = pods.filter(is_ours).flat_map(entries).flat_map(entries).collect();
        assert!(!logs.is_empty(), "{node} has no log of Keyrail's");
        for log in logs {
            let text = fs::read_to_string(&log).unwrap_or_default();
            assert_eq!(NEVER_LOGGED.iter().find(|words| text.contains(*words)), None, "in {}", log.display());
        }
    }
}

/// The kubelet may remove any of them meanwhile.
fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}
