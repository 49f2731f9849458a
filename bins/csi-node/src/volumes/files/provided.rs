//! The files of a volume from an outside store. Its Pod mounts it read-only, so all that is in it
//! is ours.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
};

use cap_std::fs::Dir;
use keyrail_provider::Provided;
use keyrail_volume::{file_name::FileName, options::KeyAccess};

use super::{
    hostile::{self, Remover, open_volume},
    set::{self, DATA, Layout, NewSet},
};
use crate::volumes::written::Written;

/// What one volume may get from its provider.
pub const MAX_BYTES: usize = 16 << 20;
const INBOX_PREFIX: &str = "..inbox-";

/// Makes an empty folder for a provider to write into. Readers see nothing of it until it is all
/// there, and a provider that was given up on finds its folder gone.
pub fn new_inbox(volume: &Path) -> io::Result<PathBuf> {
    clear_inboxes(volume)?;
    let inbox = volume.join(format!("{INBOX_PREFIX}{:016x}", fastrand::u64(..)));
    std::os::unix::fs::DirBuilderExt::mode(&mut std::fs::DirBuilder::new(), 0o700)
        .create(&inbox)
        .map(|()| inbox)
}

pub fn clear_inboxes(volume: &Path) -> io::Result<()> {
    sweep(&open_volume(volume)?, |name| {
        !name.starts_with(INBOX_PREFIX)
    })
}

/// With room for the files that a class makes from the provider's.
pub fn read(path: &Path) -> io::Result<Provided> {
    keyrail_provider::read(path, 2 * MAX_BYTES)
}

pub fn describe(path: &Path, files: &Provided) -> io::Result<Vec<Written>> {
    let volume = open_volume(path)?;
    Ok(files
        .keys()
        .map(|name| Written::now(&volume, name))
        .collect())
}

/// Replaces `old` by `new`: behind `..data` if `wants_links`, unless the volume has a layout
/// already.
///
/// `before_swap` is called once all is written aside, and before anything that readers see is
/// touched.
pub fn write(
    path: &Path,
    group: Option<u32>,
    (old, new): (&Provided, &Provided),
    wants_links: bool,
    before_swap: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let volume = open_volume(path)?;
    let previous = set::current(&volume);
    let mut set = NewSet::new(&volume, group);
    for (name, file) in new {
        set.add(
            name,
            &file.bytes,
            KeyAccess {
                mode: Some(file.mode),
                ..KeyAccess::default()
            },
        )?;
    }
    before_swap()?;

    let tops: BTreeSet<_> = new.keys().map(FileName::top).collect();
    if previous.is_some() || (old.is_empty() && wants_links) {
        set.install(Layout::LinkedTops)?;
        let sets = [set::current(&volume), previous];
        let is_set = |name: &str| sets.iter().flatten().any(|set| set == Path::new(name));
        return sweep(&volume, |name| {
            name == DATA || tops.contains(name) || is_set(name)
        });
    }
    for gone in old
        .keys()
        .filter(|name| !new.contains_key(name))
        .map(FileName::as_path)
    {
        volume.remove_file(gone)?;
        gone.ancestors()
            .skip(1)
            .for_each(|folder| drop(volume.remove_dir(folder)));
    }
    set.install(Layout::Plain)?;
    sweep(&volume, |name| tops.contains(name))
}

fn sweep(volume: &Dir, stays: impl Fn(&str) -> bool) -> io::Result<()> {
    let mut remover = Remover::default();
    for name in hostile::names(volume)? {
        if !stays(&name.to_string_lossy()) {
            let _ = remover.remove(volume, name.as_ref());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use keyrail_provider::ProvidedFile;
    use proptest::{collection, prelude::*, test_runner::RngSeed};

    use super::*;

    fn sets() -> impl Strategy<Value = Provided> {
        collection::vec(("[ab](/[ab]){0,2}", any::<u8>()), 1..5).prop_map(|entries| {
            let mut files = Provided::new();
            for (name, byte) in entries {
                let name: FileName = name.parse().unwrap();
                files.retain(|other, _| !other.collides_with(&name));
                files.insert(
                    name,
                    ProvidedFile {
                        mode: 0o400 | u32::from(byte & 0o77),
                        bytes: vec![byte].into(),
                    },
                );
            }
            files
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn readers_find_exactly_the_last_set_in_the_first_layout(rounds in collection::vec((sets(), any::<bool>()), 1..4)) {
            let volume = tempfile::tempdir().unwrap();
            let path = volume.path();
            for (new, wants_links) in &rounds {
                write(path, None, (&read(path).unwrap(), new), *wants_links, || Ok(())).unwrap();
                prop_assert!(read(path).unwrap() == *new);
                prop_assert_eq!(path.join(DATA).exists(), rounds[0].1);
            }
        }
    }
}
