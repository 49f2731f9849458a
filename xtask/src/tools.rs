//! Finds the outside programs that the tasks need, and fetches the missing ones.
//!
//! Wherever a program comes from, it ends up as a link in one directory. Nothing is installed
//! on the system.

pub mod catalog;
mod conda;
pub mod debian;
mod pypi;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use self::catalog::{Source, Tool};
use crate::files;
use crate::workspace::Workspace;

/// Searched after PATH, which often lacks them for users other than root.
const SYSTEM_DIRS: [&str; 4] = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"];
const CNI_DIRS: [&str; 3] = ["/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"];

#[derive(Clone)]
pub struct Tools {
    pub dir: PathBuf,
}

impl Tools {
    pub fn of(workspace: &Workspace) -> Self {
        // Named for the version, so that raising it leaves no old link in use.
        let (major, minor) = catalog::KUBERNETES;
        Self {
            dir: workspace.scratch(&format!("tools-{major}.{minor}")),
        }
    }

    /// A separate set, for another version of a program that this one has.
    pub fn apart(&self, name: &str) -> Self {
        Self {
            dir: self.dir.join(name),
        }
    }

    /// Makes every tool of `groups` available.
    pub fn provide(&self, groups: &[&[Tool]]) -> Result<()> {
        let _lock = files::lock(&self.dir)?;
        let mut missing = Vec::new();
        for tool in groups
            .iter()
            .copied()
            .flatten()
            .filter(|tool| !self.link(tool).exists())
        {
            match installed(tool) {
                Some(program) => self.adopt(tool, &program)?,
                None => missing.push(tool),
            }
        }
        let (mut from_conda, mut from_debian) = (BTreeSet::new(), BTreeSet::new());
        for tool in &missing {
            match tool.source {
                Source::CondaForge(package) => from_conda.insert(package),
                Source::Debian(package) => from_debian.insert(package),
            };
        }
        let cannot_fetch = || {
            let wanted: Vec<_> = missing.iter().map(|tool| format!("  {tool}")).collect();
            format!(
                "cannot fetch these programs; install them on PATH:\n{}",
                wanted.join("\n")
            )
        };
        conda::fetch(&from_conda, &self.dir.join("conda")).with_context(cannot_fetch)?;
        debian::fetch(&from_debian, &self.dir.join("debian")).with_context(cannot_fetch)?;
        for tool in missing {
            let program = self
                .fetched(tool)
                .with_context(|| format!("found no {tool}"))?;
            self.adopt(tool, &program)?;
        }
        Ok(())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.bin_dir().join(name)
    }

    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.path(name));
        command.envs(self.library_env());
        command
    }

    pub fn bin_dir(&self) -> PathBuf {
        self.dir.join("bin")
    }

    /// Apart from the rest, because iproute2 also has a program called `bridge`.
    pub fn cni_dir(&self) -> PathBuf {
        self.dir.join("cni")
    }

    /// A PATH of `first`, then the tools, then the user's own.
    pub fn search_path(&self, first: Option<&Path>) -> Result<OsString> {
        let ours = first
            .map(Path::to_owned)
            .into_iter()
            .chain([self.bin_dir()]);
        env::join_paths(ours.chain(search_dirs())).context("the target directory cannot be on PATH")
    }

    /// The root of the unpacked Debian packages.
    pub fn unpacked(&self) -> PathBuf {
        self.dir.join("debian/root")
    }

    /// Lets unpacked Debian programs find the libraries that were unpacked with them.
    pub fn library_env(&self) -> Vec<(&'static str, OsString)> {
        let dirs = ["usr/lib", "lib"].map(|lib| self.unpacked().join(lib).join(triplet()));
        let xtables = dirs
            .iter()
            .map(|dir| dir.join("xtables"))
            .find(|dir| dir.exists());
        let xtables = xtables.map(|dir| ("XTABLES_LIBDIR", dir.into()));
        let libraries = env::join_paths(dirs)
            .ok()
            .map(|dirs| ("LD_LIBRARY_PATH", dirs));
        libraries.into_iter().chain(xtables).collect()
    }

    fn link(&self, tool: &Tool) -> PathBuf {
        if tool.is_cni_plugin {
            self.cni_dir().join(tool.name)
        } else {
            self.path(tool.name)
        }
    }

    fn adopt(&self, tool: &Tool, program: &Path) -> Result<()> {
        let link = self.link(tool);
        files::create_parent(&link)?;
        // The link may be there and dangle.
        fs::remove_file(&link).ok();
        symlink(program, &link).with_context(|| format!("cannot create {}", link.display()))
    }

    fn fetched(&self, tool: &Tool) -> Option<PathBuf> {
        let root = self.dir.join(match tool.source {
            Source::CondaForge(_) => "conda",
            Source::Debian(_) => "debian/root",
        });
        if let Some(path) = tool.fixed_path() {
            return file_under(&root, &path);
        }
        let dirs = if tool.is_cni_plugin {
            &CNI_DIRS[..]
        } else {
            &SYSTEM_DIRS[..]
        };
        dirs.iter()
            .map(|dir| {
                root.join(dir.trim_start_matches('/'))
                    .join(tool.packaged_name())
            })
            .find(|program| program.is_file())
    }
}

fn triplet() -> String {
    format!("{}-linux-gnu", env::consts::ARCH)
}

fn search_dirs() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).filter(|dir| dir.is_absolute());
    dirs.chain(SYSTEM_DIRS.map(PathBuf::from)).collect()
}

/// The file at `path`. A `*` in it takes the last directory that has the rest.
fn file_under(root: &Path, path: &str) -> Option<PathBuf> {
    let path = path.trim_start_matches('/');
    let Some((before, after)) = path.split_once("/*/") else {
        return Some(root.join(path)).filter(|file| file.is_file());
    };
    let versions = fs::read_dir(root.join(before)).ok()?.flatten();
    versions
        .map(|it| it.path().join(after))
        .filter(|file| file.is_file())
        .max()
}

fn on_path(name: &str) -> Option<PathBuf> {
    search_dirs()
        .into_iter()
        .map(|dir| dir.join(name))
        .find(|program| program.is_file())
}

/// The machine's own copy of `tool`, if its version fits.
fn installed(tool: &Tool) -> Option<PathBuf> {
    let program = if let Some(path) = tool.fixed_path() {
        file_under(Path::new("/"), &path)?
    } else if tool.is_cni_plugin {
        CNI_DIRS
            .iter()
            .map(|dir| Path::new(dir).join(tool.name))
            .find(|path| path.is_file())?
    } else {
        on_path(tool.name)?
    };
    let Some(requirement) = &tool.version else {
        return Some(program);
    };
    let output = Command::new(&program)
        .args(requirement.probe)
        .output()
        .ok()?;
    requirement
        .is_met_by(&String::from_utf8_lossy(&output.stdout))
        .then_some(program)
}
