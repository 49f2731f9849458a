//! A volume on the node: a plain directory with a socket in it.
//!
//! It holds no secret, so nothing is mounted and no privilege is needed. It outlives this process,
//! and containers see the next socket at the same path.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io::{self, ErrorKind},
    os::{
        fd::AsRawFd,
        unix::{
            fs::{DirBuilderExt, PermissionsExt, symlink},
            net::UnixListener,
        },
    },
    path::{Path, PathBuf},
};

use keyrail_node::selinux;

/// As in the examples of SPIRE's driver.
const SOCKET: &str = "spire-agent.sock";
/// The name that Istio looks for, and another that SPIRE's chart has.
const ALIASES: [&str; 2] = ["socket", "api.sock"];
const UNFINISHED: &str = ".unfinished";

#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    /// SPIRE's driver mounts one directory into every Pod. A socket there would give all of them
    /// one Pod's identity.
    #[error(
        "another driver has mounted {0}: replace the Pod, and if it stays Terminating, run `umount {0}` on its node"
    )]
    Foreign(PathBuf),
    #[error("cannot write to {0}: {1}. Check the node's disk, and workload-api's --kubelet-dir")]
    Write(PathBuf, io::Error),
}

/// Makes the directory, unless it is there.
pub fn create(path: &Path) -> Result<(), DirectoryError> {
    // Only the last part: if the kubelet has removed the Pod's directory, it must stay removed.
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(failed(path)(error)),
        _ => Ok(()),
    }
}

/// Puts a new socket in the directory, in one step, in place of any earlier one.
pub fn listen(path: &Path) -> Result<UnixListener, DirectoryError> {
    let directory = File::open(path).map_err(failed(path))?;
    check_own(path, &directory)?;
    selinux::open_to_containers(path);
    // A socket's path may have only 107 bytes, and a volume's is longer.
    let short = PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd()));
    let bind = || {
        let unfinished = short.join(UNFINISHED);
        // The kubelet makes a directory for any `subPath`, even in a read-only volume.
        let cleared = fs::remove_file(&unfinished).or_else(|_| fs::remove_dir_all(&unfinished));
        ignoring(ErrorKind::NotFound, cleared)?;
        let listener = UnixListener::bind(&unfinished)?;
        listener.set_nonblocking(true)?;
        // Any user of the Pod may call. The kubelet's directories keep out those of the node.
        fs::set_permissions(&unfinished, Permissions::from_mode(0o666))?;
        directory.set_permissions(Permissions::from_mode(0o755))?;
        fs::rename(&unfinished, short.join(SOCKET))?;
        for alias in ALIASES {
            ignoring(ErrorKind::AlreadyExists, symlink(SOCKET, short.join(alias)))?;
        }
        Ok(listener)
    };
    bind().map_err(failed(path))
}

/// It is fine if there is no such directory.
pub fn remove(path: &Path) -> Result<(), DirectoryError> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        opened => check_own(path, &opened.map_err(failed(path))?)?,
    }
    // A dead socket on a disk that has turned read-only must not keep a Pod from being deleted.
    ignoring(ErrorKind::ReadOnlyFilesystem, fs::remove_dir_all(path)).map_err(failed(path))
}

fn check_own(path: &Path, directory: &File) -> Result<(), DirectoryError> {
    let is_own =
        || Ok(mount_id(directory)? == mount_id(&File::open(path.parent().unwrap_or(path))?)?);
    match is_own().map_err(failed(path))? {
        true => Ok(()),
        false => Err(DirectoryError::Foreign(path.to_owned())),
    }
}

/// A device number would not show a bind mount from the same disk.
fn mount_id(file: &File) -> io::Result<String> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))?;
    let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"));
    id.map(str::to_owned).ok_or(ErrorKind::Unsupported.into())
}

fn ignoring(kind: ErrorKind, outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| {
        if error.kind() == kind {
            Ok(())
        } else {
            Err(error)
        }
    })
}

fn failed(path: &Path) -> impl Fn(io::Error) -> DirectoryError {
    move |cause| DirectoryError::Write(path.to_owned(), cause)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_new_socket_takes_all_names_of_the_old_however_long_the_path() {
        let root = tempfile::tempdir().unwrap();
        let (path, seen) = (root.path().join("v".repeat(200)), root.path().join("seen"));
        symlink(&path, &seen).unwrap();
        create(&path).unwrap();
        let _old = listen(&path).unwrap();
        create(&path).unwrap();
        let new = listen(&path).unwrap();
        for name in ["spire-agent.sock", "socket", "api.sock"] {
            let _client = UnixStream::connect(seen.join(name)).unwrap();
            new.accept().unwrap();
        }
        assert_eq!(fs::read_dir(&path).unwrap().count(), 3);
        remove(&path).unwrap();
        remove(&path).unwrap();
        assert!(listen(&path).is_err() && create(&path.join("deeper")).is_err());
    }

    #[test]
    fn a_mount_point_is_not_ours() {
        let path = Path::new("/proc");
        let checked = check_own(path, &File::open(path).unwrap());
        assert!(matches!(checked, Err(DirectoryError::Foreign(_))));
    }
}
