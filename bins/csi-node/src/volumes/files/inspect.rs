//! What can be told of a volume from its files, whoever wrote them.

use std::{io, path::Path};

use keyrail_pki::Certificate;
use keyrail_volume::{
    FileRole,
    file_name::FileName,
    options::{Output, Renewal},
};

use super::{
    hostile::{self, open_volume},
    set::DATA,
};
use crate::volumes::{certificate, record::Record, written::Written};

/// Enough for a leaf with a thousand usual names.
const LONGEST_LEAF: u64 = 64 << 10;
const LONGEST_CHAIN: usize = 8;
const LONGEST_BUNDLE: u64 = 1 << 20;
/// A class's own CAs come first in its bundle, and all must fit into a question.
const MOST_AUTHORITIES: usize = 64;
/// The most files that are listed in a volume whose file names are not known beforehand.
const MOST_LISTED: usize = 10_000;

pub fn count_present(volume: &Path, files: &[Written]) -> usize {
    let Ok(volume) = open_volume(volume) else {
        return 0;
    };
    files
        .iter()
        .filter(|file| volume.is_file(file.name.as_path()))
        .count()
}

/// Describes, in `record`, files that someone else wrote. `output` says which of them has which
/// role.
pub fn describe(
    path: &Path,
    names: &[FileName],
    output: &Output,
    record: &mut Record,
) -> io::Result<()> {
    let volume = open_volume(path)?;
    record.files = names
        .iter()
        .map(|name| Written::now(&volume, name))
        .collect();
    record.renewal = if volume.read_link(DATA).is_ok() {
        Renewal::InPlace
    } else {
        Renewal::Restart
    };
    let file = |role| output.file_name(output.expected_format(), role);
    let trust = file(FileRole::Public)
        .and_then(|name| hostile::read_start(&volume, name.as_path(), LONGEST_BUNDLE).ok());
    let trust = trust
        .and_then(|pem| Certificate::all_from_pem(&pem).ok())
        .into_iter()
        .flatten();
    record.revision.authorities = trust
        .take(MOST_AUTHORITIES)
        .map(|ca| ca.public_key().fingerprint())
        .collect();
    if let Some(leaf) = file(FileRole::Certificate).and_then(|name| leaf(path, &name)) {
        record.certificate = Some(certificate::summary(&leaf));
        record.times.expires_at = Some(leaf.not_after());
        record.times.renew_at = leaf
            .not_after()
            .checked_sub(certificate::lifetime(&leaf) / 20)
            .ok();
    }
    Ok(())
}

/// The first certificate in a file that is no CA, or else the first. A copied chain may be in any
/// order.
pub fn leaf(volume: &Path, name: &FileName) -> Option<Certificate> {
    const END: &str = "-----END CERTIFICATE-----";
    let text =
        hostile::read_start(&open_volume(volume).ok()?, name.as_path(), LONGEST_LEAF).ok()?;
    let text = String::from_utf8_lossy(&text);
    let blocks = text.split_inclusive(END).take(LONGEST_CHAIN);
    let mut chain = blocks.map_while(|block| Certificate::from_pem(block.as_bytes()).ok());
    let first = chain.next()?;
    let later = first
        .is_authority()
        .then(|| chain.find(|it| !it.is_authority()));
    later.flatten().or(Some(first))
}

/// The files to adopt. If any of the `usual` ones are there as plain files, only those count, since
/// the Pod may have added the others. Otherwise all count, as for a copied Secret.
pub fn list(path: &Path, usual: &[FileName]) -> Vec<FileName> {
    let known: Vec<_> = usual
        .iter()
        .filter(|name| are_filled(path, std::slice::from_ref(name)))
        .cloned()
        .collect();
    if !known.is_empty() && !path.join(DATA).is_symlink() {
        return known;
    }
    let Ok(folder) = open_volume(path).map(|volume| volume.open_dir(DATA).unwrap_or(volume)) else {
        return Vec::new();
    };
    let names = hostile::names(&folder)
        .into_iter()
        .flatten()
        .take(MOST_LISTED);
    names
        .filter(|name| folder.is_file(name))
        .filter_map(|name| name.to_str()?.parse().ok())
        .collect()
}

pub fn are_filled(volume: &Path, names: &[FileName]) -> bool {
    let Ok(volume) = open_volume(volume) else {
        return false;
    };
    names.iter().all(|name| {
        volume
            .metadata(name.as_path())
            .is_ok_and(|file| file.is_file() && file.len() > 0)
    })
}

pub fn has_any(volume: &Path) -> bool {
    std::fs::read_dir(volume).is_ok_and(|mut entries| entries.next().is_some())
}
