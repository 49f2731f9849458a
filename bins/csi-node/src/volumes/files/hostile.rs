//! Reading and removing in a directory that a Pod can change under us: no recursion, no blocking,
//! and bounded work.

use std::{
    ffi::OsString,
    io::{self, ErrorKind, Read},
    path::Path,
};

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use rustix::fs::OFlags;

/// The most entries that one operation looks at. This is more than the files that we write into a
/// volume.
const MOST_STEPS: usize = 100_000;

/// With `NONBLOCK`, neither a FIFO nor a lease holds up the open.
fn open(volume: &Dir, path: &Path, flags: OFlags) -> io::Result<std::fs::File> {
    let flags = (flags | OFlags::NONBLOCK).bits().cast_signed();
    Ok(volume
        .open_with(path, OpenOptions::new().read(true).custom_flags(flags))?
        .into_std())
}

pub fn open_volume(path: &Path) -> io::Result<Dir> {
    Dir::open_ambient_dir(path, cap_std::ambient_authority())
}

/// Removes a volume's directory, with all that is in it.
pub fn remove_all(path: &Path) -> io::Result<()> {
    let (parent, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or(ErrorKind::InvalidInput)?;
    Remover::default().remove(&open_volume(parent)?, name.as_ref())
}

pub fn open_folder(volume: &Dir, path: &Path) -> io::Result<std::fs::File> {
    open(volume, path, OFlags::DIRECTORY)
}

/// A handle by which a file can be watched. This is no open of the file.
pub fn locate(volume: &Dir, path: &Path) -> io::Result<std::fs::File> {
    let flags = OFlags::PATH.bits().cast_signed();
    let located = volume.open_with(path, OpenOptions::new().read(true).custom_flags(flags))?;
    Ok(located.into_std())
}

/// At most `limit` bytes of a plain file.
pub fn read_start(volume: &Dir, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (open(volume, path, OFlags::empty())?, Vec::new());
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is no plain file"));
    }
    file.take(limit).read_to_end(&mut bytes).map(|_| bytes)
}

pub fn names(folder: &Dir) -> io::Result<impl Iterator<Item = OsString>> {
    Ok(folder
        .entries()?
        .take(MOST_STEPS)
        .flatten()
        .map(|entry| entry.file_name()))
}

/// Removes things until its steps are used up. What is left then stays for another time.
pub struct Remover {
    steps_left: usize,
}

impl Default for Remover {
    fn default() -> Self {
        Self {
            steps_left: MOST_STEPS,
        }
    }
}

impl Remover {
    /// Removes a file, a link or a tree. It is fine if there is none.
    pub fn remove(&mut self, parent: &Dir, name: &Path) -> io::Result<()> {
        while !self.remove_if_simple(parent, name)? {
            // Subfolders are moved up to the top, so that a tree of any depth needs only two
            // open folders.
            let top = parent.open_dir(name)?;
            for name in names(&top)? {
                if !self.remove_if_simple(&top, name.as_ref())? {
                    self.empty_into(&top.open_dir(&name)?, &top)?;
                }
            }
        }
        Ok(())
    }

    fn empty_into(&mut self, folder: &Dir, top: &Dir) -> io::Result<()> {
        for name in names(folder)? {
            if !self.remove_if_simple(folder, name.as_ref())? {
                folder.rename(&name, top, format!("{:016x}", fastrand::u64(..)))?;
            }
        }
        Ok(())
    }

    /// False for a folder that is not empty.
    fn remove_if_simple(&mut self, parent: &Dir, name: &Path) -> io::Result<bool> {
        let spent = || {
            io::Error::other(format!(
                "it has over {MOST_STEPS} entries, and the rest goes at the next try"
            ))
        };
        self.steps_left = self.steps_left.checked_sub(1).ok_or_else(spent)?;
        let removed = parent
            .remove_file(name)
            .or_else(|error| match error.kind() {
                ErrorKind::IsADirectory => parent.remove_dir(name),
                _ => Err(error),
            });
        match removed {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(false),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(true),
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{FileType, Mode, mknodat};

    use super::*;

    fn scratch() -> (tempfile::TempDir, Dir) {
        let root = tempfile::tempdir().unwrap();
        let dir = open_volume(root.path()).unwrap();
        (root, dir)
    }

    #[test]
    fn a_tree_of_any_depth_goes_in_bounded_rounds_and_no_link_is_followed() {
        let (_root, volume) = scratch();
        volume
            .create_dir("kept")
            .and_then(|()| volume.write("kept/file", ""))
            .unwrap();
        let mut folder = volume.try_clone().unwrap();
        for _ in 0..3000 {
            folder.create_dir("a").unwrap();
            folder = folder.open_dir("a").unwrap();
        }
        drop(folder);
        volume.symlink("../kept", "a/link").unwrap();
        let rounds = (1..100).find(|_| {
            Remover { steps_left: 1000 }
                .remove(&volume, "a".as_ref())
                .is_ok()
        });
        assert!(rounds.unwrap() > 3);
        assert_eq!(Vec::from_iter(names(&volume).unwrap()), ["kept"]);
        assert!(volume.exists("kept/file"));
    }

    #[test]
    fn a_fifo_is_refused_without_waiting_for_a_writer() {
        let (_root, volume) = scratch();
        mknodat(&volume, "fifo", FileType::Fifo, Mode::RWXU, 0).unwrap();
        assert_eq!(
            open_folder(&volume, "fifo".as_ref()).unwrap_err().kind(),
            ErrorKind::NotADirectory
        );
        assert_eq!(
            read_start(&volume, "fifo".as_ref(), 10)
                .unwrap_err()
                .to_string(),
            "it is no plain file"
        );
    }
}
