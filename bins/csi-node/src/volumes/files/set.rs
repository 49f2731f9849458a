//! The one way in which files get into a volume: a whole set is written aside, and then put in
//! place.
//!
//! So a volume that is full fails before anything that readers see is replaced.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, ErrorKind, Write},
    os::unix::fs::{PermissionsExt, fchown},
    path::{Path, PathBuf},
};

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use keyrail_volume::{file_name::FileName, options::KeyAccess};

use super::hostile::{self, Remover};

/// The link to the current set, as in the kubelet's own Secret volumes.
pub const DATA: &str = "..data";
const SET_PREFIX: &str = "..set-";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Plain files, which are replaced one by one.
    Plain,
    /// Each file is a link into `..data`. Folders are real, so what the Pod adds to one outlives a
    /// swap.
    LinkedFiles,
    /// Each entry at the top is a link into `..data`, as the Secrets Store CSI Driver has it.
    LinkedTops,
}

/// Files that readers do not see yet. They are removed on drop, unless they have become the current
/// set.
pub struct NewSet<'a> {
    volume: &'a Dir,
    /// The Pod's `fsGroup`.
    group: Option<u32>,
    folder: PathBuf,
    names: Vec<&'a FileName>,
}

/// The folder that `..data` points to.
pub fn current(volume: &Dir) -> Option<PathBuf> {
    volume.read_link(DATA).ok()
}

/// Removes every set but the current one.
pub fn remove_old(volume: &Dir) -> io::Result<()> {
    let (current, mut remover) = (current(volume), Remover::default());
    let sets = hostile::names(volume)?
        .filter(|name| name.as_encoded_bytes().starts_with(SET_PREFIX.as_bytes()));
    for set in sets
        .map(PathBuf::from)
        .filter(|set| Some(set) != current.as_ref())
    {
        let _ = remover.remove(volume, &set);
    }
    Ok(())
}

impl Drop for NewSet<'_> {
    fn drop(&mut self) {
        if current(self.volume).as_ref() != Some(&self.folder) {
            let _ = Remover::default().remove(self.volume, &self.folder);
        }
    }
}

impl<'a> NewSet<'a> {
    pub fn new(volume: &'a Dir, group: Option<u32>) -> Self {
        let folder = format!("{SET_PREFIX}{:016x}", fastrand::u64(..)).into();
        Self {
            volume,
            group,
            folder,
            names: Vec::new(),
        }
    }

    /// Takes over a file of the current set, without opening it.
    pub fn keep(&mut self, name: &'a FileName) -> io::Result<()> {
        let (volume, path) = (self.volume, self.folder.join(name.as_path()));
        self.make_folders_for(&path)?;
        volume.hard_link(Path::new(DATA).join(name.as_path()), volume, path)?;
        self.names.push(name);
        Ok(())
    }

    /// What `access` leaves unset is the volume's default.
    pub fn add(&mut self, name: &'a FileName, bytes: &[u8], access: KeyAccess) -> io::Result<File> {
        let path = self.folder.join(name.as_path());
        self.make_folders_for(&path)?;
        let file = self.volume.open_with(
            path,
            OpenOptions::new().write(true).create_new(true).mode(0o600),
        )?;
        let mut file = file.into_std();
        file.write_all(bytes)?;
        fchown(&file, access.user, access.group.or(self.group))?;
        file.set_permissions(PermissionsExt::from_mode(
            access.mode.unwrap_or(self.mode(0o640, 0o660)),
        ))?;
        self.names.push(name);
        Ok(file)
    }

    /// Lets readers see the files. The set that was current stays, for a reader that has just
    /// resolved `..data`.
    pub fn install(self, layout: Layout) -> io::Result<()> {
        match layout {
            Layout::Plain => self.move_into_place(),
            Layout::LinkedFiles => self
                .link(Path::new(DATA), &self.folder)
                .and_then(|()| self.link_files()),
            Layout::LinkedTops => self
                .link(Path::new(DATA), &self.folder)
                .and_then(|()| self.link_tops()),
        }
    }

    fn move_into_place(&self) -> io::Result<()> {
        for path in self.names.iter().map(|name| name.as_path()) {
            self.make_folders_for(path)?;
            self.volume
                .rename(self.folder.join(path), self.volume, path)?;
        }
        Ok(())
    }

    fn link_files(&self) -> io::Result<()> {
        for path in self.names.iter().map(|name| name.as_path()) {
            self.make_folders_for(path)?;
            let up: PathBuf = path.iter().skip(1).map(|_| "..").collect();
            self.link(path, &up.join(DATA).join(path))?;
        }
        Ok(())
    }

    fn link_tops(&self) -> io::Result<()> {
        for top in BTreeSet::from_iter(self.names.iter().map(|name| Path::new(name.top()))) {
            if self
                .volume
                .symlink_metadata(top)
                .is_ok_and(|entry| entry.is_dir())
            {
                Remover::default().remove(self.volume, top)?;
            }
            self.link(top, &Path::new(DATA).join(top))?;
        }
        Ok(())
    }

    fn link(&self, path: &Path, to: &Path) -> io::Result<()> {
        if self
            .volume
            .read_link(path)
            .is_ok_and(|current| current == to)
        {
            return Ok(());
        }
        let aside = format!("..link-{:016x}", fastrand::u64(..));
        self.volume.symlink(to, &aside)?;
        self.volume
            .rename(&aside, self.volume, path)
            .inspect_err(|_| drop(self.volume.remove_file(&aside)))
    }

    fn make_folders_for(&self, file: &Path) -> io::Result<()> {
        let mut folder = PathBuf::new();
        for part in file.parent().into_iter().flatten() {
            folder.push(part);
            match self.volume.create_dir(&folder) {
                Ok(()) => {
                    let made = hostile::open_folder(self.volume, &folder)?;
                    fchown(&made, None, self.group)?;
                    made.set_permissions(PermissionsExt::from_mode(self.mode(0o755, 0o2775)))?;
                }
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// The modes are secret-operator's, and what the kubelet makes of those for an `fsGroup`.
    fn mode(&self, plain: u32, with_group: u32) -> u32 {
        if self.group.is_some() {
            with_group
        } else {
            plain
        }
    }
}
