//! The dev cluster's daemons, and the nodes' files as seen through them. None of it needs the API
//! server.

use std::{
    fs,
    path::{Path, PathBuf},
};

use rustix::process::Pid;

use crate::{SYSTEM, state_file};

/// A process such as `kube-apiserver` or `kubelet-node1`, or the holder of a node's namespaces.
pub fn daemon(name: &str) -> Pid {
    let pid = fs::read_to_string(state_file(&format!("pids/{name}.pid"))).unwrap();
    Pid::from_raw(pid.trim().parse().unwrap()).unwrap()
}

pub fn on_node(node: &str, path: impl AsRef<Path>) -> PathBuf {
    format!(
        "/proc/{}/root{}",
        daemon(node).as_raw_nonzero(),
        path.as_ref().display()
    )
    .into()
}

/// The log files of Keyrail's Pods whose names begin with `prefix`, ended containers included.
pub fn logs(node: &str, prefix: &str) -> Vec<PathBuf> {
    let ours = format!("/{SYSTEM}_{prefix}");
    let pods =
        entries(on_node(node, "/var/log/pods")).filter(|pod| pod.to_string_lossy().contains(&ours));
    pods.flat_map(entries).flat_map(entries).collect()
}

/// The kubelet may remove any of them meanwhile.
fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}
