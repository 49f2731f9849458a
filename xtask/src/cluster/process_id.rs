//! Names one process for good, where a pid alone could come to mean another.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use crate::{files, wait};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    start_ticks: u64,
    boot: String,
}

impl ProcessId {
    /// This process, as the mounted /proc knows it. That may be an outer PID namespace's.
    pub fn own() -> Result<Self> {
        let pid = fs::read_link("/proc/self")?.to_string_lossy().parse()?;
        Self::of(pid).context("cannot read /proc/self/stat")
    }

    fn of(pid: i32) -> Option<Self> {
        let start_ticks = start_ticks(&fs::read_to_string(format!("/proc/{pid}/stat")).ok()?)?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        Some(Self {
            pid,
            start_ticks,
            boot,
        })
    }

    pub fn load(path: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        files::write(path, serde_json::to_vec(self)?)
    }

    pub fn is_alive(&self) -> bool {
        Self::of(self.pid).as_ref() == Some(self)
    }

    /// Kills the process and waits for its end.
    pub fn kill(&self) -> Result<()> {
        let pid = Pid::from_raw(self.pid).context("not a process id")?;
        // The descriptor is opened before the check, so the pid cannot change hands in between.
        let sent = pidfd_open(pid, PidfdFlags::empty()).and_then(|process| {
            if self.is_alive() {
                pidfd_send_signal(process, Signal::KILL)
            } else {
                Ok(())
            }
        });
        if sent != Err(Errno::SRCH) {
            sent.with_context(|| format!("cannot kill process {}; is it root's?", self.pid))?;
        }
        wait::until("the cluster's processes to end", || {
            ensure!(!self.is_alive(), "process {} is still there", self.pid);
            Ok(())
        })
    }
}

/// When the process with this `/proc/<pid>/stat` started, unless it has ended.
fn start_ticks(stat: &str) -> Option<u64> {
    // The command name comes before these fields, and may hold spaces and parentheses.
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.next().filter(|state| !matches!(*state, "Z" | "X"))?;
    fields.nth(18)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn start_time_is_found_whatever_the_name_and_zombies_have_none() {
        let stat = |state| format!("7 (a) b) {state} 1 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 4242 0");
        assert_eq!(start_ticks(&stat("S")), Some(4242));
        assert_eq!(start_ticks(&stat("Z")), None);
    }

    #[test]
    fn process_that_reuses_the_pid_is_spared() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let id = ProcessId::of(child.id().try_into().unwrap()).unwrap();
        let earlier = ProcessId {
            pid: id.pid,
            start_ticks: 0,
            boot: id.boot.clone(),
        };
        earlier.kill().unwrap();
        assert!(id.is_alive());
        id.kill().unwrap();
        assert!(!child.wait().unwrap().success());
    }
}
