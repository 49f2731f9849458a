//! What the cluster mounts over its private view of the host's files.

use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change};

use super::network;
use super::node::Node;
use crate::files;
use crate::state::State;

/// The kubelet overwrites these host-wide settings unless they already read as it wants.
const KUBELET_SETTINGS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

/// Where a node's programs write. With sockets under /run, a deep checkout does no harm either.
const NODE_DIRS: [&str; 4] = ["/run", "/var/lib/kubelet", "/var/lib/cni", "/var/log"];

/// Mounts what the control plane needs and the nodes inherit.
pub fn prepare_cluster(state: &State) -> Result<()> {
    mount("proc", "/proc", "proc", MountFlags::empty(), None).context("cannot mount /proc")?;
    tmpfs("/run")?;
    for (setting, value) in KUBELET_SETTINGS {
        cover(
            state,
            &format!("/proc/sys/{setting}"),
            &format!("{value}\n"),
        )?;
    }
    let nodes = Node::ALL.map(|node| format!("{} {}\n", node.address(), node.name()));
    cover(
        state,
        "/etc/hosts",
        &format!("127.0.0.1 localhost\n{}", nodes.concat()),
    )?;
    cover(
        state,
        "/etc/resolv.conf",
        &format!("nameserver {}\nsearch cluster.local\n", network::HUB),
    )
}

pub fn prepare_node() -> Result<()> {
    NODE_DIRS.into_iter().try_for_each(tmpfs)?;
    // A CSI driver's mounts must reach the kubelet. The host is cut off already: unshare made
    // every mount private.
    mount_change(
        "/",
        MountPropagationFlags::SHARED | MountPropagationFlags::REC,
    )
    .context("cannot make / a shared mount")
}

fn tmpfs(dir: &str) -> Result<()> {
    files::create_dir(Path::new(dir))?;
    mount("tmpfs", dir, "tmpfs", MountFlags::empty(), c"mode=755")
        .with_context(|| format!("cannot mount a tmpfs on {dir}"))
}

/// Hides the file `path`, if there is one, behind a private file.
fn cover(state: &State, path: &str, content: &str) -> Result<()> {
    if !Path::new(path).exists() {
        return Ok(());
    }
    let private = state.write(&format!("covers{path}"), content)?;
    mount_bind(private, path).with_context(|| format!("cannot mount over {path}"))
}
