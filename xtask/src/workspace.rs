//! The Cargo workspace: where things are, and how they are built.
//!
//! Every build selects the whole workspace. Selecting one package would resolve other features,
//! and build most dependencies again.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::command::Run;

#[derive(Clone, Copy)]
pub enum Profile {
    Debug,
    Release,
}

impl Profile {
    /// What Cargo calls the directory of its output.
    pub fn directory(self) -> &'static str {
        match self {
            Self::Debug => "debug",
            Self::Release => "release",
        }
    }
}

#[derive(Deserialize)]
pub struct Workspace {
    #[serde(rename = "workspace_root")]
    pub root: PathBuf,
    #[serde(rename = "target_directory")]
    pub target: PathBuf,
}

impl Workspace {
    pub fn locate() -> Result<Self> {
        let metadata = cargo()
            .args(["metadata", "--no-deps", "--format-version=1"])
            .read()?;
        serde_json::from_str(&metadata).context("cannot understand `cargo metadata`")
    }

    /// A directory for xtask's own files.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.target.join("xtask").join(name)
    }

    /// The binaries that run in a cluster: all of `bins/` but the kubectl plugins.
    pub fn servers(&self) -> Vec<String> {
        let entries = fs::read_dir(self.root.join("bins"))
            .into_iter()
            .flatten()
            .flatten();
        let mut names: Vec<_> = entries
            .filter(|entry| entry.path().join("Cargo.toml").exists())
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .filter(|name| !name.starts_with("kubectl-"))
            .collect();
        names.sort();
        names
    }

    /// Builds every binary, and returns the directory that holds them.
    pub fn build(&self, profile: Profile) -> Result<PathBuf> {
        self.build_targets(profile, ["--bins".to_owned()])
    }

    /// The same for some binaries, because each takes minutes to link in a release build.
    pub fn build_only(&self, profile: Profile, names: &[String]) -> Result<PathBuf> {
        self.build_targets(profile, names.iter().map(|name| format!("--bin={name}")))
    }

    fn build_targets(
        &self,
        profile: Profile,
        targets: impl IntoIterator<Item = String>,
    ) -> Result<PathBuf> {
        self.build_command(profile).args(targets).run()?;
        Ok(self.target.join(profile.directory()))
    }

    /// `cargo build`, for the caller to name the binaries.
    pub fn build_command(&self, profile: Profile) -> Command {
        let cargo_profile = match profile {
            Profile::Debug => "dev",
            Profile::Release => "release",
        };
        let mut build = cargo();
        build
            .current_dir(&self.root)
            .args(["build", "--workspace", "--profile", cargo_profile])
            .arg("--target-dir")
            .arg(&self.target);
        build
    }

    pub fn cargo(&self, verb: &str) -> Command {
        let mut command = cargo();
        command.current_dir(&self.root).arg(verb);
        command
    }

    /// Builds the binaries and the tests in one go, which leaves no core idle between them.
    pub fn build_all(&self) -> Result<()> {
        self.build_command(Profile::Debug)
            .args(["--bins", "--tests"])
            .run()
    }

    /// Runs every test that needs no cluster.
    pub fn run_unit_tests(&self) -> Result<()> {
        self.cargo("test")
            .args(["--workspace", "--no-fail-fast"])
            .run()
    }

    /// Builds the tests, and returns the integration test binaries of the package in `dir`.
    pub fn integration_tests(&self, dir: &Path) -> Result<Vec<TestBinary>> {
        let messages = cargo()
            .args(["test", "--workspace", "--no-run"])
            .arg("--message-format=json-render-diagnostics")
            .stderr(Stdio::inherit())
            .read()?;
        Ok(test_binaries(&messages, &dir.join("Cargo.toml")))
    }
}

#[derive(Debug, PartialEq)]
pub struct TestBinary {
    pub name: String,
    pub path: PathBuf,
}

fn test_binaries(messages: &str, manifest: &Path) -> Vec<TestBinary> {
    #[derive(Deserialize)]
    struct Artifact {
        manifest_path: PathBuf,
        executable: PathBuf,
        target: Target,
    }
    #[derive(Deserialize)]
    struct Target {
        name: String,
        kind: Vec<String>,
    }
    messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Artifact>(line).ok())
        .filter(|artifact| artifact.manifest_path == manifest && artifact.target.kind == ["test"])
        .map(|artifact| TestBinary {
            name: artifact.target.name,
            path: artifact.executable,
        })
        .collect()
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    without_own_package(&mut cargo);
    cargo
}

/// `cargo run` describes xtask in variables. Build scripts that watch them would run again.
pub fn without_own_package(command: &mut Command) -> &mut Command {
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_packages_integration_tests_are_picked() {
        let messages = r#"
            {"manifest_path":"/e2e/Cargo.toml","executable":"/t/a","target":{"name":"socket","kind":["test"]}}
            {"manifest_path":"/e2e/Cargo.toml","executable":"/t/b","target":{"name":"demo","kind":["bin"]}}
            {"manifest_path":"/e2e/Cargo.toml","executable":null,"target":{"name":"e2e","kind":["lib"]}}
            {"manifest_path":"/bus/Cargo.toml","executable":"/t/c","target":{"name":"socket","kind":["test"]}}
            {"reason":"build-finished","success":true}"#;
        assert_eq!(
            test_binaries(messages, Path::new("/e2e/Cargo.toml")),
            [TestBinary {
                name: "socket".into(),
                path: "/t/a".into()
            }]
        );
    }
}
