//! The checks that run no test.

use std::fs;
use std::process::Command;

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
            .args(["--quiet", "--workspace", "--all-targets"])
            .args(["--", "-D", "warnings"])
            .run()
    });
}

/// The same in a process of its own, which slows no test.
pub fn run_in_background(phases: &Phases) {
    phases.run("lints, beside the end-to-end tests", || {
        Command::new("/proc/self/exe")
            .args(["lint", "--idle"])
            .run()
    });
}

/// Gives this process and its children the lowest priority, as far as the system allows.
pub fn yield_to_others() {
    rustix::process::nice(19).ok();
    // Linux may share the cores out among sessions first, and heed `nice` only within each.
    if rustix::process::setsid().is_ok() {
        fs::write("/proc/self/autogroup", "19").ok();
    }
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
