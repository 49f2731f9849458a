//! Debian's packages for one architecture, from which a release's images take their libraries.
//! Nothing comes from the build machine's own `/lib`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::architecture::Architecture;
use crate::command::Run;
use crate::files;
use crate::tools::{Tools, debian};

pub struct Sysroot {
    pub architecture: Architecture,
    /// The distribution's short name, such as `debian`.
    pub vendor: String,
    /// The distribution's `/etc/os-release`.
    pub os_release: String,
    tools: Tools,
    packages: Vec<Package>,
}

/// Each is unpacked alone, so that a file's package is known.
pub struct Package {
    pub name: String,
    pub version: String,
    /// Its paragraph in dpkg's format.
    pub control: String,
    root: PathBuf,
}

impl Sysroot {
    /// Always downloads, so that a release has that day's security fixes.
    pub fn fetch(
        tools: &Tools,
        architecture: Architecture,
        names: &BTreeSet<&str>,
        dir: &Path,
    ) -> Result<Self> {
        let archives = debian::download_for(architecture.name(), names, &dir.join("apt"))
            .with_context(|| {
                format!(
                    "cannot fetch the images' libraries for {architecture}: make the release on \
                     Debian, or on a system whose apt sources have {architecture} packages"
                )
            })?;
        let mut packages = Vec::new();
        for archive in archives {
            let control = Command::new("dpkg").arg("-f").arg(&archive).read()?;
            let field = |name: &str| {
                let value = control.lines().find_map(|line| line.strip_prefix(name));
                value
                    .map(str::to_owned)
                    .with_context(|| format!("{} has no {name}", archive.display()))
            };
            let (name, version) = (field("Package: ")?, field("Version: ")?);
            let root = dir.join(&name);
            debian::unpack(&archive, &root)?;
            packages.push(Package {
                name,
                version,
                control,
                root,
            });
        }
        packages.sort_by(|a, b| a.name.cmp(&b.name));
        let os_release = files::read_text("/etc/os-release")?;
        let vendor = os_release.lines().find_map(|line| line.strip_prefix("ID="));
        Ok(Self {
            architecture,
            vendor: vendor.unwrap_or("debian").trim_matches('"').to_owned(),
            os_release,
            tools: tools.clone(),
            packages,
        })
    }

    /// The package that installs `path`, and where that file is here.
    pub fn file(&self, path: &str) -> Option<(&Package, PathBuf)> {
        let path = path.trim_start_matches('/');
        let places = self.packages.iter().map(|it| (it, it.root.join(path)));
        places.into_iter().find(|(_, file)| file.is_file())
    }

    pub fn library(&self, name: &str) -> Option<(&Package, PathBuf)> {
        let path = format!("lib/{}/{name}", self.architecture.triplet());
        self.file(&format!("usr/{path}"))
            .or_else(|| self.file(&path))
    }

    /// A package's licence terms. Some packages link their documents to another's.
    pub fn copyright(&self, package: &Package) -> Option<PathBuf> {
        let documents = package.root.join("usr/share/doc").join(&package.name);
        let documents = documents.read_link().unwrap_or(documents);
        let owner = documents.file_name()?.display();
        let (_, file) = self.file(&format!("usr/share/doc/{owner}/copyright"))?;
        Some(file)
    }

    /// The libraries that `program` names. Unlike ldd, readelf reads any architecture's programs.
    pub fn needed_by(&self, program: &Path) -> Result<Vec<String>> {
        let mut readelf = self.tools.command("readelf");
        readelf.env("LC_ALL", "C").arg("--dynamic").arg(program);
        Ok(needed(&readelf.read()?).map(str::to_owned).collect())
    }
}

fn needed(listing: &str) -> impl Iterator<Item = &str> {
    let lines = listing.lines().filter(|line| line.contains("(NEEDED)"));
    lines.filter_map(|line| line.split_once('[')?.1.strip_suffix(']'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_does_not_need_itself() {
        let listing = " 0x01 (NEEDED)    Shared library: [libc.so.6]\n\
                        0x01 (NEEDED)    Shared library: [ld-linux-aarch64.so.1]\n\
                        0x0e (SONAME)    Library soname: [libm.so.6]\n";
        let names = Vec::from_iter(needed(listing));
        assert_eq!(names, ["libc.so.6", "ld-linux-aarch64.so.1"]);
    }
}
