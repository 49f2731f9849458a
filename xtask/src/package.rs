//! `cargo xtask package`: the kubectl plugin, for those who have no Rust.

use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::command::Run;
use crate::tools::{Tools, catalog};
use crate::workspace::{Profile, Workspace};
use crate::{files, image};

pub const PLUGIN: &str = "kubectl-keyrail";

pub fn archive_name(version: &str, os: &str, machine: &str) -> String {
    format!("{PLUGIN}-{version}-{os}-{machine}.tar.gz")
}

pub fn write(workspace: &Workspace) -> Result<()> {
    let binaries = workspace.build_only(Profile::Release, &[PLUGIN.to_owned()])?;
    let directory = workspace.target.join("package");
    let name = archive_name(
        env!("CARGO_PKG_VERSION"),
        env::consts::OS,
        env::consts::ARCH,
    );
    let archive = directory.join(&name);
    files::create_dir(&directory)?;
    let tools = Tools::of(workspace);
    tools.provide(&[catalog::IMAGES])?;
    tools
        .command("strip")
        .arg("-o")
        .arg(directory.join(PLUGIN))
        .arg(binaries.join(PLUGIN))
        .run()?;
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "-czf"]).arg(&archive);
    tar.arg("-C")
        .arg(&directory)
        .arg(PLUGIN)
        .arg("-C")
        .arg(&workspace.root)
        .arg("LICENSE")
        .run()?;
    fs::remove_file(directory.join(PLUGIN))?;
    let digest = image::sha256(&fs::read(&archive)?);
    files::write(
        &archive.with_added_extension("sha256"),
        format!("{}  {name}\n", digest.trim_start_matches("sha256:")),
    )?;
    println!("{}", archive.display());
    Ok(())
}
