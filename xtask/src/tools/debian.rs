//! Unpacks Debian packages without installing them.
//!
//! apt gets package lists of its own, so this needs neither root nor an earlier `apt-get update`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::on_path;
use crate::command::Run;
use crate::files;

/// Unpacks `packages`, and the libraries for them that the system lacks, into `dir/root`.
pub fn fetch(packages: &BTreeSet<&str>, dir: &Path) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let work = dir.join("apt");
    for archive in download(packages, &work, &[])? {
        unpack(&archive, &dir.join("root"))?;
    }
    files::remove_dir(&work)
}

/// Downloads `packages` and all that they depend on, as for an empty system of `architecture`.
pub fn download_for(
    architecture: &str,
    packages: &BTreeSet<&str>,
    work: &Path,
) -> Result<Vec<PathBuf>> {
    let settings = [
        format!("APT::Architecture={architecture}"),
        format!("APT::Architectures={architecture}"),
        "Dir::State::status=/dev/null".to_owned(),
    ];
    download(packages, work, &settings)
}

pub fn unpack(archive: &Path, root: &Path) -> Result<()> {
    let mut dpkg = Command::new("dpkg");
    dpkg.arg("-x").arg(archive).arg(root).read().map(drop)
}

/// Returns the archives, which are under `work`.
fn download(packages: &BTreeSet<&str>, work: &Path, settings: &[String]) -> Result<Vec<PathBuf>> {
    let apt_get = on_path("apt-get").context("apt-get is not on PATH")?;
    eprintln!(
        "Fetching with apt-get: {}",
        Vec::from_iter(packages.iter().copied()).join(", ")
    );
    let downloads = work.join("downloads");
    files::remove_dir(work)?;
    for needed in ["lists/partial", "cache/archives/partial", "downloads"] {
        files::create_dir(&work.join(needed))?;
    }
    // The system's hooks, which run after an update, would work on the system's files.
    let no_hooks = "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n";
    files::write(&work.join("apt.conf"), no_hooks)?;
    let apt = |verb: &str| {
        let mut apt = Command::new(&apt_get);
        apt.current_dir(&downloads).env("LC_ALL", "C").arg(verb);
        apt.arg("-c")
            .arg(work.join("apt.conf"))
            .args(["-o", "Debug::NoLocking=true"]);
        apt.args([
            "-o",
            &format!("Dir::State::Lists={}", work.join("lists").display()),
        ]);
        apt.args([
            "-o",
            &format!("Dir::Cache={}", work.join("cache").display()),
        ]);
        for setting in settings {
            apt.args(["-o", setting]);
        }
        apt
    };

    // One broken source fails the update, but matters only if a package then cannot be found.
    if let Err(error) = apt("update").read() {
        eprintln!("warning: {error}");
    }
    let plan = apt("install")
        .args(["--simulate", "--no-install-recommends"])
        .args(packages)
        .read()?;
    let wanted: BTreeSet<_> = packages
        .iter()
        .copied()
        .chain(new_packages(&plan))
        .collect();
    apt("download").args(wanted).read()?;
    let archives = fs::read_dir(&downloads)?;
    archives.map(|archive| Ok(archive?.path())).collect()
}

/// What a simulated installation adds. Upgrades are left out: a second libc would do harm.
fn new_packages(plan: &str) -> impl Iterator<Item = &str> {
    plan.lines().filter_map(|line| {
        let (package, versions) = line.strip_prefix("Inst ")?.split_once(' ')?;
        versions.starts_with('(').then_some(package)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn upgrades_are_not_fetched() {
        let plan = "Inst libc6 [2.36-8] (2.36-9 Debian:12 [amd64])\n\
                    Inst libnftnl11 (1.2.4-2 Debian:12 [amd64])\n\
                    Conf libnftnl11 (1.2.4-2 Debian:12 [amd64])";
        assert_eq!(Vec::from_iter(new_packages(plan)), ["libnftnl11"]);
    }
}
