//! File operations whose errors name the path.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::Run;

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    Ok(String::from_utf8_lossy(&read(path.as_ref())?).into_owned())
}

/// Replaces the file in one step, so that a process polling it never sees a part.
pub fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    create_parent(path)?;
    let partial = path.with_added_extension("partial");
    fs::write(&partial, content)
        .and_then(|()| fs::rename(&partial, path))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Writes to a file of procfs or cgroupfs.
pub fn set(path: impl AsRef<Path>, value: &str) -> Result<()> {
    let path = path.as_ref();
    fs::write(path, value).with_context(|| format!("cannot set {} to {value}", path.display()))
}

pub fn create_dir(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))
}

pub fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), create_dir)
}

/// Leaves `path` as an empty directory that only this user can enter.
pub fn reset_private_dir(path: &Path) -> Result<()> {
    remove_dir(path)?;
    create_parent(path)?;
    let created = DirBuilder::new().mode(0o700).create(path);
    created.with_context(|| format!("cannot create {}", path.display()))
}

pub fn remove_dir(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Copies a directory to the new path `to`, with what its links point at in their place.
pub fn copy_dir(from: &Path, to: &Path) -> Result<()> {
    create_parent(to)?;
    Command::new("cp").arg("-RL").arg(from).arg(to).run()
}

pub fn append_to(path: &Path) -> Result<File> {
    create_parent(path)?;
    let file = File::options().create(true).append(true).open(path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

/// Keeps other runs of xtask away from `dir` until the result is dropped.
pub fn lock(dir: &Path) -> Result<File> {
    let file = append_to(&dir.with_added_extension("lock"))?;
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        eprintln!(
            "Waiting for another `cargo xtask` to finish with {}",
            dir.display()
        );
    }
    file.lock()
        .with_context(|| format!("cannot lock {}", dir.display()))?;
    Ok(file)
}
