//! A provider's files, from its answer or from the folder that it has written to.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
};

use cap_std::fs::{Dir, MetadataExt};
use keyrail_csi::provider::File;
use keyrail_shape::{Inputs, Shape};
use keyrail_volume::file_name::FileName;
use zeroize::Zeroizing;

use crate::credentials::DEFAULT_MODE;

const MAX_ENTRIES: usize = 10_000;

/// One file. Its content is never printed.
#[derive(Clone, PartialEq, Eq)]
pub struct ProvidedFile {
    /// Its permissions.
    pub mode: u32,
    /// Its content.
    pub bytes: Zeroizing<Vec<u8>>,
}

impl std::fmt::Debug for ProvidedFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ProvidedFile({:o})", self.mode)
    }
}

/// Files by their paths.
pub type Provided = BTreeMap<FileName, ProvidedFile>;

/// What a reader finds under `path`. No link is followed out of it.
pub fn read(path: &Path, most_bytes: usize) -> io::Result<Provided> {
    let (root, mut files, mut folders) = (
        Dir::open_ambient_dir(path, cap_std::ambient_authority())?,
        Provided::new(),
        vec![PathBuf::from(".")],
    );
    let (mut entries, mut bytes) = (0, 0_u64);
    while let Some(folder) = folders.pop() {
        for entry in root.read_dir(&folder)? {
            let name = entry?.file_name();
            if name.as_encoded_bytes().starts_with(b"..") {
                continue;
            }
            let path = folder.join(name);
            let metadata = match root.metadata(&path) {
                // A link whose file has gone.
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                found => found?,
            };
            (entries, bytes) = (
                entries + 1,
                bytes.saturating_add(if metadata.is_file() {
                    metadata.len()
                } else {
                    0
                }),
            );
            if entries > MAX_ENTRIES || bytes > most_bytes as u64 {
                return Err(io::Error::other(format!(
                    "it has over {MAX_ENTRIES} files or {} MiB",
                    most_bytes >> 20
                )));
            } else if metadata.is_dir() {
                folders.push(path);
            } else if metadata.is_file() {
                let file = ProvidedFile {
                    mode: metadata.mode() & 0o777,
                    bytes: root.read(&path)?.into(),
                };
                files.insert(
                    path.to_string_lossy().parse().map_err(io::Error::other)?,
                    file,
                );
            }
        }
    }
    Ok(files)
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BadFile {
    #[error("the file {0:?}, and {1}")]
    Name(String, keyrail_volume::file_name::BadFileName),
    #[error("the file {0} with the mode {1}: write a mode from 0 to 511, which is 0777 in octal")]
    Mode(FileName, i32),
    #[error("{0} both as a file and as a folder: rename one of them")]
    Collision(String),
}

/// Of two files with one path, the last counts.
pub(crate) fn checked(given: Vec<File>) -> Result<Provided, BadFile> {
    let mut files = Provided::new();
    for File {
        path,
        mode,
        contents,
    } in given
    {
        let name: FileName = path.parse().map_err(|fault| BadFile::Name(path, fault))?;
        let mode = match u32::try_from(mode) {
            // Protobuf cannot tell 0 from a mode that was never set.
            Ok(0) => DEFAULT_MODE,
            Ok(mode @ ..=0o777) => mode,
            _ => return Err(BadFile::Mode(name, mode)),
        };
        files.insert(
            name,
            ProvidedFile {
                mode,
                bytes: contents.into(),
            },
        );
    }
    without_collision(files)
}

/// With the files that `shape` makes. Those are as private as the most private of the others.
pub(crate) fn shaped(mut files: Provided, shape: &Shape) -> Result<Provided, String> {
    let made = shape.apply(&inputs(&files)).map_err(|it| it.to_string())?;
    let mode = files.values().fold(0o666, |mode, file| mode & file.mode) | 0o400;
    files.extend(
        made.into_iter()
            .map(|(name, bytes)| (name, ProvidedFile { mode, bytes })),
    );
    without_collision(files).map_err(|it| format!("it would have {it}"))
}

/// As a shape reads them.
pub fn inputs(files: &Provided) -> Inputs<'_> {
    files
        .iter()
        .map(|(name, file)| (name, file.bytes.as_slice()))
        .collect()
}

fn without_collision(files: Provided) -> Result<Provided, BadFile> {
    let folders: BTreeSet<_> = files
        .keys()
        .flat_map(|name| name.as_path().ancestors().skip(1))
        .collect();
    match files.keys().find(|name| folders.contains(name.as_path())) {
        Some(both) => Err(BadFile::Collision(both.to_string())),
        None => Ok(files),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_providers_files_stay_inside_the_volume_and_have_plain_modes() {
        for (given, outcome) in [
            (&[("a", 0o600), ("./a", 0o440)][..], "a 440"),
            (&[("a/b", 0)], "a/b 644"),
            (&[("../a", 0o644)], "starts with `..`"),
            (&[("..data/a", 0o644)], "starts with `..`"),
            (&[("/etc/a", 0o644)], "starts with `/`"),
            (&[("", 0o644)], "names no file"),
            (&[("a", 0o4755)], "from 0 to 511"),
            (&[("a", -1)], "from 0 to 511"),
            (
                &[("a", 0), ("a.b", 0), ("a/b/c", 0)],
                "a both as a file and as a folder",
            ),
        ] {
            let files = given.iter().map(|&(path, mode)| File {
                path: path.to_owned(),
                mode,
                contents: vec![1],
            });
            let said = match checked(files.collect()) {
                Ok(files) => files
                    .iter()
                    .map(|(name, file)| format!("{name} {:o}", file.mode))
                    .collect(),
                Err(fault) => fault.to_string(),
            };
            assert!(said.contains(outcome), "{given:?}: {said}");
        }
    }
}
