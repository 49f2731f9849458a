//! Writes a volume's files, in either layout.
//!
//! The Pod can write here too, and could plant links. Every path is therefore resolved inside the
//! volume, and a file is only ever created anew and then renamed into place.

pub mod provided;

use std::{
    io::{self, ErrorKind, Write},
    os::unix::fs::{PermissionsExt, fchown},
    path::{Path, PathBuf},
};

use cap_std::fs::{Dir, MetadataExt, OpenOptions, OpenOptionsExt};
use keyrail_pki::Certificate;
use keyrail_volume::{
    File,
    file_name::FileName,
    options::{KeyAccess, Renewal},
};
use serde::{Deserialize, Serialize};

use super::Record;

/// The link to the current set of files, as in the kubelet's own Secret volumes.
const DATA: &str = "..data";
const SET_PREFIX: &str = "..set-";

/// What is to be written.
pub struct Filling {
    pub files: Vec<File>,
    pub key_access: KeyAccess,
}

/// A file as we left it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Written {
    name: FileName,
    /// Its length and the time of its last write. A digest would put something of a secret on the disk.
    stamp: Option<(u64, i64, i64)>,
}

impl Written {
    fn now(volume: &Dir, name: &FileName) -> Self {
        let stamp = volume
            .metadata(name.as_path())
            .ok()
            .map(|file| (file.len(), file.mtime(), file.mtime_nsec()));
        Self {
            name: name.clone(),
            stamp,
        }
    }

    fn was_changed(&self, volume: &Dir) -> bool {
        let now = Self::now(volume, &self.name);
        self.stamp.is_some() && now.stamp.is_some() && now != *self
    }
}

pub fn count_present(volume: &Path, files: &[Written]) -> usize {
    let Ok(volume) = open(volume) else { return 0 };
    files
        .iter()
        .filter(|file| volume.is_file(file.name.as_path()))
        .count()
}

/// Describes, in `record`, files that someone else wrote.
pub fn survey(path: &Path, names: &[FileName], record: &mut Record) -> io::Result<()> {
    const LONGEST_CERTIFICATE: u64 = 1 << 20;
    let volume = open(path)?;
    record.files = names
        .iter()
        .map(|name| Written::now(&volume, name))
        .collect();
    record.renewal = if volume.read_link(DATA).is_ok() {
        Renewal::InPlace
    } else {
        Renewal::Restart
    };
    let leaf = names.get(1).map(FileName::as_path).filter(|name| {
        volume
            .metadata(name)
            .is_ok_and(|it| it.len() < LONGEST_CERTIFICATE)
    });
    if let Some(leaf) = leaf.and_then(|name| Certificate::from_pem(&volume.read(name).ok()?).ok()) {
        record.certificate = Some(crate::summary::describe(&leaf));
        record.times.expires_at = Some(leaf.not_after());
        record.times.renew_at = leaf
            .not_after()
            .checked_sub(leaf.not_after().duration_since(leaf.not_before()) / 20)
            .ok();
    }
    Ok(())
}

pub fn are_filled(volume: &Path, names: &[FileName]) -> bool {
    let is_filled = |volume: &Dir, name: &FileName| {
        volume
            .metadata(name.as_path())
            .is_ok_and(|file| file.is_file() && file.len() > 0)
    };
    open(volume).is_ok_and(|volume| names.iter().all(|name| is_filled(&volume, name)))
}

pub fn has_any(volume: &Path) -> bool {
    std::fs::read_dir(volume).is_ok_and(|mut entries| entries.next().is_some())
}

/// Writes `filling` over what `before` describes, and lists the files in `record`.
///
/// Returns the files that the Pod had changed, and whose changes are now lost.
pub fn write(
    path: &Path,
    filling: &Filling,
    before: Option<&Record>,
    record: &mut Record,
) -> io::Result<Vec<FileName>> {
    let writer = Writer {
        volume: open(path)?,
        group: record.group,
        key_access: filling.key_access,
    };
    let old_files = before.map_or(&[][..], |before| &before.files);
    // Products add to their truststore, and need not lose that while the trust is the same.
    let is_same_trust = record.renewal == Renewal::Restart
        && record.trust.is_some()
        && before.is_some_and(|it| it.trust == record.trust);
    let kept = old_files
        .first()
        .filter(|trust| is_same_trust && trust.was_changed(&writer.volume));
    let is_kept = |name: &FileName| kept.is_some_and(|kept| kept.name == *name);
    let lost = old_files
        .iter()
        .filter(|old| !is_kept(&old.name) && old.was_changed(&writer.volume));
    let is_pods_own = |name: &&FileName| {
        before.is_some()
            && old_files.iter().all(|old| old.name != **name)
            && writer.volume.exists(name.as_path())
    };
    let lost = lost
        .map(|old| &old.name)
        .chain(
            filling
                .files
                .iter()
                .map(|file| &file.name)
                .filter(is_pods_own),
        )
        .cloned()
        .collect();
    let files: Vec<_> = filling
        .files
        .iter()
        .filter(|file| !is_kept(&file.name))
        .collect();

    let set = PathBuf::from(format!("{SET_PREFIX}{:016x}", fastrand::u64(..)));
    // The whole set is made aside first, so that a full volume fails before anything is replaced.
    let written = files
        .iter()
        .try_for_each(|file| writer.stage(&set, file))
        .and_then(|()| match record.renewal {
            Renewal::Restart => writer.move_into_place(&set, &files),
            Renewal::InPlace => writer.swap_in(&set, &files),
        });
    if record.renewal == Renewal::Restart
        || !writer
            .volume
            .read_link(DATA)
            .is_ok_and(|current| current == set)
    {
        let _ = writer.volume.remove_dir_all(&set);
    }
    written?;
    for gone in old_files
        .iter()
        .filter(|old| filling.files.iter().all(|file| file.name != old.name))
    {
        let _ = writer.volume.remove_file(gone.name.as_path());
    }
    let stamped = |file: &File| {
        kept.filter(|_| is_kept(&file.name))
            .cloned()
            .unwrap_or_else(|| Written::now(&writer.volume, &file.name))
    };
    record.files = filling.files.iter().map(stamped).collect();
    Ok(lost)
}

fn open(volume: &Path) -> io::Result<Dir> {
    Dir::open_ambient_dir(volume, cap_std::ambient_authority())
}

struct Writer {
    volume: Dir,
    group: Option<u32>,
    key_access: KeyAccess,
}

impl Writer {
    fn stage(&self, set: &Path, file: &File) -> io::Result<()> {
        let path = set.join(file.name.as_path());
        self.make_folders_for(&path)?;
        let mut staged = self
            .volume
            .open_with(
                path,
                OpenOptions::new().write(true).create_new(true).mode(0o600),
            )?
            .into_std();
        staged.write_all(&file.bytes)?;
        // What the Pod made of the file before goes for its successor too.
        let old = self
            .volume
            .metadata(file.name.as_path())
            .ok()
            .filter(|old| old.is_file());
        let chosen = if file.is_key {
            self.key_access
        } else {
            KeyAccess::default()
        };
        let access = old.map_or(chosen, |old| KeyAccess {
            mode: Some(old.mode() & 0o777),
            user: Some(old.uid()),
            group: Some(old.gid()),
        });
        fchown(&staged, access.user, access.group.or(self.group))?;
        staged.set_permissions(PermissionsExt::from_mode(
            access.mode.unwrap_or(self.mode(0o640, 0o660)),
        ))
    }

    fn move_into_place(&self, set: &Path, files: &[&File]) -> io::Result<()> {
        files
            .iter()
            .map(|file| file.name.as_path())
            .try_for_each(|path| {
                self.make_folders_for(path)?;
                self.volume.rename(set.join(path), &self.volume, path)
            })?;
        self.remove_sets_but(&[])
    }

    fn swap_in(&self, set: &Path, files: &[&File]) -> io::Result<()> {
        let previous = self.volume.read_link(DATA).ok();
        self.link(Path::new(DATA), set)?;
        // Folders are real and only files are links, so what the Pod adds to a folder outlives a swap.
        for path in files.iter().map(|file| file.name.as_path()) {
            self.make_folders_for(path)?;
            let up: PathBuf = path.iter().skip(1).map(|_| "..").collect();
            self.link(path, &up.join(DATA).join(path))?;
        }
        // The set before stays for one more round, for a reader that has just resolved the link.
        self.remove_sets_but(&Vec::from_iter(
            previous.as_deref().into_iter().chain([set]),
        ))
    }

    fn remove_sets_but(&self, kept: &[&Path]) -> io::Result<()> {
        for name in self
            .volume
            .entries()?
            .flatten()
            .map(|entry| PathBuf::from(entry.file_name()))
        {
            if name.to_string_lossy().starts_with(SET_PREFIX) && !kept.contains(&name.as_path()) {
                let _ = self.volume.remove_dir_all(name);
            }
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
            .rename(&aside, &self.volume, path)
            .inspect_err(|_| drop(self.volume.remove_file(&aside)))
    }

    fn make_folders_for(&self, file: &Path) -> io::Result<()> {
        let mut folder = PathBuf::new();
        for part in file.parent().into_iter().flatten() {
            folder.push(part);
            match self.volume.create_dir(&folder) {
                Ok(()) => {
                    let made = self.volume.open(&folder)?.into_std();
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
