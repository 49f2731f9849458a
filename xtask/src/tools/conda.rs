//! Fetches conda-forge packages with whichever client the user has.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::on_path;
use crate::command::Run;
use crate::files;

pub fn fetch(packages: &BTreeSet<&str>, prefix: &Path) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let client = ["micromamba", "mamba", "conda"]
        .into_iter()
        .find_map(on_path)
        .context("none of micromamba, mamba and conda is on PATH; any of them would do")?;
    eprintln!(
        "Fetching from conda-forge: {}",
        Vec::from_iter(packages.iter().copied()).join(", ")
    );
    let exists = prefix.join("conda-meta/history").exists();
    if !exists {
        // An interrupted `create` leaves a directory that the clients refuse.
        files::remove_dir(prefix)?;
    }
    Command::new(client)
        .arg(if exists { "install" } else { "create" })
        .args([
            "--yes",
            "--quiet",
            "--override-channels",
            "--channel",
            "conda-forge",
            "--prefix",
        ])
        .arg(prefix)
        .args(packages)
        .read()?;
    Ok(())
}
