//! Writes a volume's files, in either layout.
//!
//! The Pod can write here too, and could plant links. Every path is therefore resolved inside the
//! volume, and a file is only ever created anew and then renamed into place.

use std::{
    io::{self, ErrorKind, Write},
    os::unix::fs::{PermissionsExt, fchown},
    path::{Path, PathBuf},
};

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use keyrail_volume::{file_name::FileName, options::Renewal};

use crate::content::File;

/// The link to the current set of files, as in the kubelet's own Secret volumes.
const DATA: &str = "..data";
const SET_PREFIX: &str = "..set-";

pub fn count_present(volume: &Path, names: &[FileName]) -> usize {
    let Ok(volume) = open(volume) else { return 0 };
    names.iter().filter(|name| volume.is_file(name.as_path())).count()
}

pub fn are_filled(volume: &Path, names: &[FileName]) -> bool {
    let is_filled = |volume: &Dir, name: &FileName| {
        volume.metadata(name.as_path()).is_ok_and(|file| file.is_file() && file.len() > 0)
    };
    open(volume).is_ok_and(|volume| names.iter().all(|name| is_filled(&volume, name)))
}

pub fn has_any(volume: &Path) -> bool {
    std::fs::read_dir(volume).is_ok_and(|mut entries| entries.next().is_some())
}

pub fn write(volume: &Path, layout: Renewal, group: Option<u32>, files: &[File]) -> io::Result<()> {
    let writer = Writer { volume: open(volume)?, group };
    let set = PathBuf::from(format!("{SET_PREFIX}{:016x}", fastrand::u64(..)));
    // The whole set is made aside first, so that a full volume fails before anything is replaced.
    let written = files.iter().try_for_each(|file| writer.stage(&set, file)).and_then(|()| match layout {
        Renewal::Restart => writer.move_into_place(&set, files),
        Renewal::InPlace => writer.swap_in(&set, files),
    });
    if layout == Renewal::Restart || !writer.volume.read_link(DATA).is_ok_and(|current| current == set) {
        let _ = writer.volume.remove_dir_all(&set);
    }
    written
}

fn open(volume: &Path) -> io::Result<Dir> {
    Dir::open_ambient_dir(volume, cap_std::ambient_authority())
}

struct Writer {
    volume: Dir,
    group: Option<u32>,
}

impl Writer {
    fn stage(&self, set: &Path, file: &File) -> io::Result<()> {
        let path = set.join(file.name.as_path());
        self.make_folders_for(&path)?;
        let mut staged =
            self.volume.open_with(path, OpenOptions::new().write(true).create_new(true).mode(0o600))?.into_std();
        staged.write_all(&file.bytes)?;
        self.grant(&staged, 0o640, 0o660)
    }

    fn move_into_place(&self, set: &Path, files: &[File]) -> io::Result<()> {
        files.iter().map(|file| file.name.as_path()).try_for_each(|path| {
            self.make_folders_for(path)?;
            self.volume.rename(set.join(path), &self.volume, path)
        })
    }

    fn swap_in(&self, set: &Path, files: &[File]) -> io::Result<()> {
        let previous = self.volume.read_link(DATA).ok();
        self.link(Path::new(DATA), set)?;
        // Folders are real and only files are links, so what the Pod adds to a folder outlives a swap.
        for path in files.iter().map(|file| file.name.as_path()) {
            self.make_folders_for(path)?;
            let up: PathBuf = path.iter().skip(1).map(|_| "..").collect();
            self.link(path, &up.join(DATA).join(path))?;
        }
        // The set before stays for one more round, for a reader that has just resolved the link.
        for name in self.volume.entries()?.flatten().map(|entry| PathBuf::from(entry.file_name())) {
            if name.to_string_lossy().starts_with(SET_PREFIX) && name != set && Some(&name) != previous.as_ref() {
                let _ = self.volume.remove_dir_all(name);
            }
        }
        Ok(())
    }

    fn link(&self, path: &Path, to: &Path) -> io::Result<()> {
        if self.volume.read_link(path).is_ok_and(|current| current == to) {
            return Ok(());
        }
        let aside = format!("..link-{:016x}", fastrand::u64(..));
        self.volume.symlink(to, &aside)?;
        self.volume.rename(&aside, &self.volume, path).inspect_err(|_| drop(self.volume.remove_file(&aside)))
    }

    fn make_folders_for(&self, file: &Path) -> io::Result<()> {
        let mut folder = PathBuf::new();
        for part in file.parent().into_iter().flatten() {
            folder.push(part);
            match self.volume.create_dir(&folder) {
                Ok(()) => self.grant(&self.volume.open(&folder)?.into_std(), 0o755, 0o2775)?,
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// The modes are secret-operator's, and what the kubelet makes of those for an `fsGroup`.
    fn grant(&self, made: &std::fs::File, mode: u32, mode_with_group: u32) -> io::Result<()> {
        fchown(made, None, self.group)?;
        made.set_permissions(PermissionsExt::from_mode(if self.group.is_some() { mode_with_group } else { mode }))
    }
}
