//! Daemons that end when xtask does, however it ends.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::daemon::Daemon;
use crate::state::State;
use crate::wait;

pub struct Group {
    state: State,
    children: Vec<(String, Child)>,
}

impl Group {
    pub fn new(state: &State) -> Self {
        Self {
            state: state.clone(),
            children: Vec::new(),
        }
    }

    pub fn start(&mut self, daemon: Daemon) -> Result<()> {
        // Unlike its path, this link survives a build that replaces xtask.
        let daemon = daemon.through(
            "/proc/self/exe",
            &["tethered", &std::process::id().to_string(), "--"],
        );
        let child = daemon.spawn(&self.state)?;
        self.children.push((daemon.name, child));
        Ok(())
    }

    /// Waits for the daemon `name` to do something, and gives up at once if any daemon ends.
    pub fn wait_for<T>(
        &mut self,
        name: &str,
        to_do: &str,
        attempt: impl Fn() -> Result<T>,
    ) -> Result<T> {
        let outcome = wait::until(&format!("{name} {to_do}"), || match self.check_running() {
            Ok(()) => attempt().map(Ok),
            Err(ended) => Ok(Err(ended)),
        });
        outcome.map_err(|timeout| anyhow!("{timeout:#}\n{}", self.state.log_tail(name)))?
    }

    fn check_running(&mut self) -> Result<()> {
        for (name, child) in &mut self.children {
            ensure!(
                child.try_wait()?.is_none(),
                "{name} has ended; {}",
                self.state.log_tail(name)
            );
        }
        Ok(())
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // Their data is thrown away, so there is nothing to stop gracefully for.
        for (_, child) in self.children.iter_mut().rev() {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}

/// Becomes `command`, after asking the kernel to kill it when the process `parent` ends.
pub fn run_tethered(parent: u32, command: &mut Command) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(
        std::os::unix::process::parent_id() == parent,
        "process {parent} has already ended"
    );
    Err(command.exec()).with_context(|| format!("cannot start {}", command.get_program().display()))
}
