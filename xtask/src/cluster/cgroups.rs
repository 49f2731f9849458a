//! Keeps the containers' cgroups under a parent that belongs to this checkout.
//!
//! Without per-Pod cgroups, containerd always uses `/k8s.io`. So inside the cluster, the parent is
//! mounted in place of each hierarchy's root.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};
use rustix::mount::{UnmountFlags, mount_bind, mount_move, unmount};

use crate::image::sha256;
use crate::state::State;
use crate::{files, wait};

pub fn check_writable() -> Result<()> {
    let hierarchies = hierarchies()?;
    ensure!(
        !hierarchies.is_empty(),
        "no cgroups are mounted under /sys/fs/cgroup"
    );
    hierarchies.iter().try_for_each(|root| {
        access(root, Access::WRITE_OK)
            .with_context(|| format!("cannot write to {}", root.display()))
    })
}

/// Makes the parents, and mounts them over the roots. For the cluster's own mount namespace only.
pub fn confine(state: &State) -> Result<()> {
    let staging = Path::new("/run/cgroup");
    files::create_dir(staging)?;
    for root in hierarchies()? {
        let parent = root.join(parent_name(state));
        files::create_dir(&parent)?;
        // A version 1 cpuset starts with no CPUs and no memory, and then accepts no process.
        for setting in ["cpuset.cpus", "cpuset.mems"] {
            if let Ok(value) = fs::read_to_string(root.join(setting)) {
                files::set(parent.join(setting), &value)?;
            }
        }
        // The root has to go, not just be covered: runc goes by the first mount it finds
        // listed.
        mount_bind(&parent, staging)
            .and_then(|()| unmount(&root, UnmountFlags::DETACH))
            .and_then(|()| mount_move(staging, &root))
            .with_context(|| format!("cannot mount {} on its root", parent.display()))?;
    }
    Ok(())
}

pub fn remove(state: &State) -> Result<()> {
    for root in hierarchies()? {
        let parent = root.join(parent_name(state));
        // A cgroup stays busy for a moment after its last process was killed.
        let removal = wait::until(
            &format!("{} to empty", parent.display()),
            || match remove_tree(&parent) {
                Err(error) if error.kind() == ErrorKind::ResourceBusy => Err(error.into()),
                finished => Ok(finished),
            },
        )?;
        removal.with_context(|| format!("cannot remove {}", parent.display()))?;
    }
    Ok(())
}

/// A cgroup's files cannot be deleted; they go with the directory.
fn remove_tree(cgroup: &Path) -> io::Result<()> {
    if !cgroup.exists() {
        return Ok(());
    }
    for entry in fs::read_dir(cgroup)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        }
    }
    fs::remove_dir(cgroup)
}

fn parent_name(state: &State) -> String {
    format!("keyrail-{:.12}", sha256(state.dir.as_os_str().as_bytes()))
}

fn hierarchies() -> Result<Vec<PathBuf>> {
    Ok(cgroup_mounts(&files::read_text("/proc/self/mounts")?))
}

fn cgroup_mounts(mounts: &str) -> Vec<PathBuf> {
    let cgroup_mount = |line: &str| {
        let mut fields = line.split(' ').skip(1);
        let (path, kind) = (Path::new(fields.next()?), fields.next()?);
        let is_hierarchy =
            matches!(kind, "cgroup" | "cgroup2") && path.starts_with("/sys/fs/cgroup");
        is_hierarchy.then(|| path.to_owned())
    };
    mounts.lines().filter_map(cgroup_mount).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hierarchies_of_both_versions_are_found() {
        let mounts = "tmpfs /sys/fs/cgroup tmpfs rw 0 0\n\
                      cgroup /sys/fs/cgroup/cpu cgroup rw,cpu 0 0\n\
                      cgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0\n\
                      none /run/elsewhere cgroup2 rw 0 0";
        let expected = ["/sys/fs/cgroup/cpu", "/sys/fs/cgroup/unified"].map(PathBuf::from);
        assert_eq!(cgroup_mounts(mounts), expected);
    }
}
