//! The directory or tmpfs that holds a volume's files.

use std::{
    ffi::{CStr, CString},
    fs::{self, DirBuilder, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, PermissionsExt, chown},
    path::Path,
};

use rustix::{
    io::Errno,
    mount::{MountFlags, UnmountFlags, mount, unmount},
};

use super::{
    error::{Action, VolumeError},
    files::{hostile, inspect},
    mount_point::is_mount_point,
};

#[derive(Clone, Copy, Debug)]
pub enum Backing {
    Tmpfs { size_limit: u64 },
    Disk,
}

impl Backing {
    pub(super) fn is_present(self, path: &Path) -> bool {
        match self {
            Self::Tmpfs { .. } if is_mount_point(path) => true,
            // Files with no mount are an unprivileged driver's. An empty directory is what a
            // reboot leaves.
            _ => inspect::has_any(path),
        }
    }

    /// Makes an empty volume, in place of whatever an unfinished attempt left.
    pub(super) fn create(self, path: &Path, group: Option<u32>) -> Result<(), VolumeError> {
        // A container may still hold an emptied directory, and would never see a new one.
        if is_mount_point(path) || self.is_present(path) {
            remove(path)?;
        }
        // Only the last part: if the kubelet has removed the Pod's directory, it must stay
        // removed.
        match DirBuilder::new().mode(0o700).create(path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                return Err(VolumeError::of(Action::Create, path)(error));
            }
            _ => {}
        }
        match self {
            Self::Tmpfs { size_limit } => {
                mount_tmpfs(path, size_limit).map_err(VolumeError::of(Action::Mount, path))?
            }
            Self::Disk => keyrail_node::selinux::open_to_containers(path),
        }
        open_to(path, group)
    }
}

/// secret-operator's 0750, or what the kubelet makes of that for an `fsGroup`.
pub(super) fn open_to(path: &Path, group: Option<u32>) -> Result<(), VolumeError> {
    let mode = if group.is_some() { 0o2770 } else { 0o750 };
    let opened = chown(path, None, group)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)));
    opened.map_err(VolumeError::of(Action::SetGroup, path))
}

fn mount_tmpfs(path: &Path, size_limit: u64) -> io::Result<()> {
    let flags = MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::NOSUID;
    with_noswap(size_limit, |options| {
        mount("keyrail", path, "tmpfs", flags, options)
    })
}

/// Mounts with `noswap`, which keeps keys off a swap disk, or else without. Linux takes the option
/// from 6.4, outside user namespaces, and never in a remount, so it must be given here.
fn with_noswap(
    size_limit: u64,
    mut mount: impl FnMut(&CStr) -> Result<(), Errno>,
) -> io::Result<()> {
    let options = |more| CString::new(format!("size={size_limit},mode=0700{more}"));
    match mount(&options(",noswap")?) {
        Err(Errno::INVAL) => Ok(mount(&options("")?)?),
        outcome => Ok(outcome?),
    }
}

/// Removes the volume at `path`, whoever made it. It is fine if there is none.
pub(super) fn remove(path: &Path) -> Result<(), VolumeError> {
    // secret-operator stacks a mount for each repeated publish.
    while is_mount_point(path) {
        // Detached, so that a stray open file cannot keep a Pod from being deleted.
        let unmounted = unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        unmounted.map_err(|error| VolumeError::of(Action::Unmount, path)(error.into()))?;
    }
    match hostile::remove_all(path) {
        // The files went with the mount. An empty folder must not keep a Pod from being
        // deleted.
        Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem && !inspect::has_any(path) => {
            Ok(())
        }
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(VolumeError::of(Action::Remove, path)(error))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noswap_is_left_out_only_if_the_kernel_refuses_it() {
        let (with, without) = (c"size=1,mode=0700,noswap", c"size=1,mode=0700");
        for (answers, tried, is_mounted) in [
            (vec![Ok(())], vec![with], true),
            (vec![Err(Errno::INVAL), Ok(())], vec![with, without], true),
            (vec![Err(Errno::INVAL); 2], vec![with, without], false),
            (vec![Err(Errno::PERM)], vec![with], false),
        ] {
            let mut calls = Vec::new();
            let outcome = with_noswap(1, |options| {
                calls.push(options.to_owned());
                answers[calls.len() - 1]
            });
            assert!(calls.iter().map(CString::as_c_str).eq(tried), "{calls:?}");
            assert_eq!(outcome.is_ok(), is_mounted, "{answers:?}");
        }
    }
}
