//! Writes the files of a volume whose content the issuer gave. Its Pod may have changed them, or
//! added its own.

use std::{collections::HashSet, io, net::IpAddr, path::Path};

use cap_std::fs::{Dir, MetadataExt};
use keyrail_runtime::clock;
use keyrail_volume::{
    File, FileRole,
    file_name::FileName,
    options::{Format, KeyAccess, Renewal},
};
use zeroize::Zeroizing;

use super::{
    hostile::{locate, open_volume, read_start},
    set::{self, DATA, Layout, NewSet},
};
use crate::volumes::{
    holding::{Holding, Part, Read},
    opens::Opens,
    record::{Record, Stage},
    written::Written,
};

/// Of a copy's files. A tenant chooses their number.
const MOST_WATCHED: usize = 5;

/// What is to be written.
#[derive(Default)]
pub struct Filling {
    pub files: Vec<File>,
    /// Files that stay as they are, beside those.
    pub kept: Vec<Written>,
    pub key_access: KeyAccess,
    /// The file that has the volume's trust.
    pub trust_file: Option<FileName>,
    /// A certificate that only gains these names is no news to the program.
    pub pod_ips: Vec<IpAddr>,
}

impl Filling {
    fn part_of(&self, file: &File) -> Part {
        match Some(&file.name) == self.trust_file.as_ref() {
            true => Part::Trust,
            false => Part::Key,
        }
    }

    /// The files whose opening shows that the program has read their part, the surest first. A
    /// certificate is not among them: whatever only reports its expiry reads that too, as we do.
    fn telling(&self) -> Vec<&File> {
        let has_key = self.files.iter().any(|it| it.is_key);
        let is_telling = |file: &&File| match Format::role_of(file.name.top()) {
            _ if file.is_key || self.part_of(file) == Part::Trust => true,
            Some(FileRole::Certificate) => false,
            Some(FileRole::Public) => !has_key,
            _ => true,
        };
        let mut files = Vec::from_iter(self.files.iter().filter(is_telling));
        files.sort_by_key(|it| (self.part_of(it) != Part::Trust, !it.is_key));
        files
    }

    fn watched(&self) -> Vec<&FileName> {
        let first = self.telling().into_iter().take(MOST_WATCHED);
        first.map(|it| &it.name).collect()
    }
}

/// `trust` together with the volume's other files, if those are whole and as we left them.
pub fn with_other_files(path: &Path, record: &Record, trust: File) -> Option<Filling> {
    let has_place = record.is_whole() && record.file_names().any(|it| *it == trust.name);
    let volume = open_volume(path).ok().filter(|_| has_place)?;
    let others = record.files.iter().filter(|it| it.name != trust.name);
    let keep = |old: &Written| old.is_unchanged(&volume).then(|| old.clone());
    Some(Filling {
        kept: others.map(keep).collect::<Option<_>>()?,
        trust_file: Some(trust.name.clone()),
        files: vec![trust],
        ..Filling::default()
    })
}

/// Watches the files of a volume that an earlier process wrote.
pub fn watch_again(path: &Path, record: &mut Record, opens: &Opens) {
    let Ok(volume) = open_volume(path) else {
        return;
    };
    // The program may have started while nobody watched. If it had opened its key before, it had
    // started by then. An open of the trust alone may have been an init container's.
    let Holding {
        key,
        trust,
        was_ready,
        ..
    } = &record.holding;
    let has_started = !key.is_unopened || (!trust.is_unopened && *was_ready);
    for file in &record.files {
        let Some(part) = file.watched_as else {
            continue;
        };
        let is_watched = record.holding.part(part).awaits_open()
            && locate(&volume, file.name.as_path())
                .is_ok_and(|it| opens.watch(record, part, &it, false));
        let read = record.holding.part_mut(part);
        if read.is_unopened && !(has_started && is_watched) {
            *read = Read::default();
        }
    }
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

/// Writes `filling` over what `before` describes. `record` gets the list of files, and what the
/// program now holds. Its stage says whether the volume is new.
///
/// Returns the files that the Pod had changed, and whose changes are now lost.
pub fn write(
    path: &Path,
    filling: &Filling,
    before: Option<&Record>,
    record: &mut Record,
    opens: &Opens,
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
    let all_names = new_names
        .clone()
        .chain(filling.kept.iter().map(|it| &it.name));
    let lost = changed
        .chain(new_names.clone().filter(is_pods_own))
        .cloned()
        .collect();

    set::remove_old(&volume)?;
    let files = Vec::from_iter(filling.files.iter().filter(|file| !is_kept(&file.name)));
    let mut swapped = swap(&volume, filling, &files, record, opens)?;
    // A write that was cut off may have swapped the files already, and not said so.
    if before.is_some_and(|it| it.stage == Stage::Refilling) {
        swapped
            .changed
            .extend(files.iter().map(|it| filling.part_of(it)));
    }
    for gone in old_names.difference(&all_names.collect()) {
        let _ = volume.remove_file(gone.as_path());
    }

    let watched = filling.watched();
    let stamped = |file: &File| match kept.filter(|_| is_kept(&file.name)) {
        Some(kept) => kept.clone(),
        None => {
            let mut written = Written::now(&volume, &file.name);
            written.watched_as = watched.contains(&&file.name).then(|| filling.part_of(file));
            written
        }
    };
    let new = filling.files.iter().map(stamped);
    record.files = new.chain(filling.kept.iter().cloned()).collect();
    note_swap(before, record, filling, &swapped);
    Ok(lost)
}

/// What a swap has found of each part.
#[derive(Default)]
struct Swapped {
    /// Its old files had been opened.
    opened: HashSet<Part>,
    changed: HashSet<Part>,
    /// An open of its new files would go unseen.
    unwatched: HashSet<Part>,
}

fn swap(
    volume: &Dir,
    filling: &Filling,
    files: &[&File],
    record: &Record,
    opens: &Opens,
) -> io::Result<Swapped> {
    let (mut set, watched) = (NewSet::new(volume, record.group), filling.watched());
    let parts = HashSet::from_iter(files.iter().map(|it| filling.part_of(it)));
    let mut seen = HashSet::new();
    for file in files {
        let access = access(volume, file, filling.key_access);
        let (written, part) = (
            set.add(&file.name, &file.bytes, access)?,
            filling.part_of(file),
        );
        if watched.contains(&&file.name) && opens.watch(record, part, &written, true) {
            seen.insert(&file.name);
        }
    }
    let telling = filling.telling();
    let is_unwatched = |part: &Part| {
        let mut own = telling
            .iter()
            .filter(|it| filling.part_of(it) == *part)
            .peekable();
        own.peek().is_none() || own.any(|it| !seen.contains(&it.name))
    };
    let unwatched = parts.iter().copied().filter(is_unwatched).collect();
    filling.kept.iter().try_for_each(|it| set.keep(&it.name))?;

    let compare_with = |folder: &Path| {
        let opened = opens.hand_over(&record.target, &parts);
        let differs = |file: &&&File| {
            let (path, longer) = (
                folder.join(file.name.as_path()),
                file.bytes.len() as u64 + 1,
            );
            let old = read_start(volume, &path, longer).map(Zeroizing::new);
            !old.is_ok_and(|old| old == file.bytes)
        };
        let changed = files.iter().filter(differs).map(|it| filling.part_of(it));
        Swapped {
            opened,
            changed: changed.collect(),
            unwatched,
        }
    };
    // An old set outlives its swap, so its watches can last until no reader finds it.
    match (record.renewal, set::current(volume)) {
        (Renewal::InPlace, Some(old)) => set
            .install(Layout::LinkedFiles)
            .map(|()| compare_with(&old)),
        (renewal, _) => {
            let swapped = compare_with(Path::new(""));
            set.install(match renewal {
                Renewal::Restart => Layout::Plain,
                Renewal::InPlace => Layout::LinkedFiles,
            })?;
            Ok(swapped)
        }
    }
}

fn note_swap(before: Option<&Record>, record: &mut Record, filling: &Filling, swapped: &Swapped) {
    let mut holding = before.map(|it| it.holding.clone()).unwrap_or_default();
    for part in Part::ALL {
        let read = holding.part_mut(part);
        read.is_unopened |= record.stage == Stage::Creating;
        if swapped.opened.contains(&part) || (read.is_unopened && swapped.unwatched.contains(&part))
        {
            read.note_open();
        }
        if let Some(before) = before.filter(|_| swapped.changed.contains(&part)) {
            holding.note_swap(part, (before, record), &filling.pod_ips, clock::now());
        }
    }
    record.holding = holding;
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
