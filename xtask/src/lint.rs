//! The checks that run no test.

use anyhow::Result;

use crate::command::Run;
use crate::phases::Phases;
use crate::tools::{Tools, catalog};
use crate::workspace::Workspace;

const SCRIPTS: [&str; 2] = [".ci/run", "xtask/src/image/database.sh"];

pub fn run(workspace: &Workspace, phases: &Phases) {
    phases.run("rustfmt", || {
        workspace.cargo("fmt").args(["--all", "--check"]).run()
    });
    phases.run("shellcheck", || shellcheck(workspace));
    phases.run("cargo-deny", || deny(workspace));
    phases.run("clippy", || {
        let mut clippy = workspace.cargo("clippy");
        clippy
            .args(["--workspace", "--all-targets", "--", "-D", "warnings"])
            .run()
    });
}

fn shellcheck(workspace: &Workspace) -> Result<()> {
    let tools = Tools::of(workspace);
    tools.provide(&[catalog::LINTERS])?;
    let mut shellcheck = tools.command("shellcheck");
    shellcheck.current_dir(&workspace.root).args(SCRIPTS).run()
}

pub fn deny(workspace: &Workspace) -> Result<()> {
    let tools = Tools::of(workspace);
    tools.provide(&[catalog::CARGO_DENY])?;
    let mut deny = tools.command("cargo-deny");
    deny.current_dir(&workspace.root)
        .args(["--locked", "check", "licenses", "bans", "sources"])
        .run()
}
