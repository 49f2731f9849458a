//! Runs the end-to-end tests under cargo-nextest, as `.config/nextest.toml` arranges them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::command::Run;
use crate::files;
use crate::tools::Tools;
use crate::workspace::{Workspace, without_own_package};

/// What nextest would ask Cargo, asked beforehand: the dev cluster has no route to a registry.
pub struct Nextest<'a> {
    workspace: &'a Workspace,
    program: PathBuf,
    packages: PathBuf,
    binaries: PathBuf,
}

impl<'a> Nextest<'a> {
    pub fn prepare(workspace: &'a Workspace) -> Result<Self> {
        let dir = workspace.scratch("nextest");
        let nextest = Self {
            workspace,
            program: Tools::of(workspace).path("cargo-nextest"),
            packages: dir.join("packages.json"),
            binaries: dir.join("binaries.json"),
        };
        let mut metadata = workspace.cargo("metadata");
        metadata.args(["--format-version=1", "--no-deps"]);
        files::write(&nextest.packages, metadata.read()?)?;
        let binaries = without_own_package(&mut Command::new(&nextest.program))
            .current_dir(&workspace.root)
            .args(["nextest", "list", "--workspace", "--cargo-quiet"])
            .args(["--list-type=binaries-only", "--message-format=json"])
            .stderr(Stdio::inherit())
            .read()?;
        files::write(&nextest.binaries, binaries)?;
        Ok(nextest)
    }

    /// `command` takes a directory and a program, and says how to run it beside Keyrail.
    pub fn run(
        &self,
        profile: &str,
        args: &[OsString],
        command: impl FnOnce(&Path, &Path) -> Result<Command>,
    ) -> Result<()> {
        let status = command(&self.workspace.root, &self.program)?
            .args(["nextest", "run", "--run-ignored=only", "--profile", profile])
            .arg("--cargo-metadata")
            .arg(&self.packages)
            .arg("--binaries-metadata")
            .arg(&self.binaries)
            .args(args)
            .status()?;
        ensure!(status.success(), "cargo-nextest failed ({status})");
        Ok(())
    }
}
