//! Writes the files of a volume whose content the issuer gave. Its Pod may have changed them, or
//! added its own.

use std::{collections::HashSet, io, path::Path};

use cap_std::fs::{Dir, MetadataExt};
use keyrail_volume::{
    File,
    file_name::FileName,
    options::{KeyAccess, Renewal},
};

use super::{
    hostile::{open_volume, read_start},
    set::{self, DATA, Layout, NewSet},
};
use crate::volumes::{record::Record, written::Written};

/// What is to be written.
pub struct Filling {
    pub files: Vec<File>,
    pub key_access: KeyAccess,
    /// The file whose content the record's `trust` describes.
    pub trust_file: Option<FileName>,
}

/// `trust` together with the volume's other files, if those are whole and as we left them.
pub fn with_other_files(path: &Path, record: &Record, trust: File) -> Option<Filling> {
    let has_place = record.is_whole() && record.file_names().any(|it| *it == trust.name);
    let volume = open_volume(path).ok().filter(|_| has_place)?;
    let keep = |old: &Written| {
        if old.name == trust.name {
            return Some(trust.clone());
        }
        let bytes = read_start(&volume, old.name.as_path(), old.length()).ok()?;
        Some(File::new(&old.name, bytes)).filter(|_| old.is_unchanged(&volume))
    };
    Some(Filling {
        files: record.files.iter().map(keep).collect::<Option<_>>()?,
        key_access: KeyAccess::default(),
        trust_file: None,
    })
}

/// Fails if the Pod has put a folder where a file belongs, before anything is written that would
/// then be left over.
pub fn check_places(path: &Path, filling: &Filling) -> io::Result<()> {
    let volume = open_volume(path)?;
    let mut places = filling
        .files
        .iter()
        .map(|file| file.name.as_path())
        .chain([Path::new(DATA)]);
    match places.find(|place| volume.symlink_metadata(place).is_ok_and(|it| it.is_dir())) {
        Some(place) => Err(io::Error::other(format!(
            "the Pod has made {} a folder: remove that",
            place.display()
        ))),
        None => Ok(()),
    }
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
    let volume = open_volume(path)?;
    let old_files = before.map_or(&[][..], |before| &before.files);
    let old_names: HashSet<_> = old_files.iter().map(|old| &old.name).collect();
    // Products add to their truststore, and need not lose that while the trust is the same.
    let is_same_trust = record.renewal == Renewal::Restart
        && record.trust.is_some()
        && before.is_some_and(|it| it.trust == record.trust);
    let old_trust = old_files
        .iter()
        .find(|old| Some(&old.name) == filling.trust_file.as_ref());
    let kept = old_trust.filter(|trust| is_same_trust && trust.was_changed(&volume));
    let is_kept = |name: &FileName| kept.is_some_and(|kept| kept.name == *name);

    let changed = old_files
        .iter()
        .filter(|old| !is_kept(&old.name) && old.was_changed(&volume))
        .map(|old| &old.name);
    let is_pods_own = |name: &&FileName| {
        before.is_some() && !old_names.contains(name) && volume.exists(name.as_path())
    };
    let new_names = filling.files.iter().map(|file| &file.name);
    let lost = changed
        .chain(new_names.clone().filter(is_pods_own))
        .cloned()
        .collect();

    set::remove_old(&volume)?;
    let mut set = NewSet::new(&volume, record.group);
    for file in filling.files.iter().filter(|file| !is_kept(&file.name)) {
        set.add(
            &file.name,
            &file.bytes,
            access(&volume, file, filling.key_access),
        )?;
    }
    set.install(match record.renewal {
        Renewal::Restart => Layout::Plain,
        Renewal::InPlace => Layout::LinkedFiles,
    })?;
    for gone in old_names.difference(&new_names.clone().collect()) {
        let _ = volume.remove_file(gone.as_path());
    }

    let stamped = |name| {
        kept.filter(|_| is_kept(name))
            .cloned()
            .unwrap_or_else(|| Written::now(&volume, name))
    };
    record.files = new_names.map(stamped).collect();
    Ok(lost)
}

/// A file that replaces another keeps its owner and mode, since the Pod may have set them.
fn access(volume: &Dir, file: &File, of_keys: KeyAccess) -> KeyAccess {
    match volume.metadata(file.name.as_path()) {
        Ok(old) if old.is_file() => KeyAccess {
            mode: Some(old.mode() & 0o777),
            user: Some(old.uid()),
            group: Some(old.gid()),
        },
        _ if file.is_key => of_keys,
        _ => KeyAccess::default(),
    }
}
