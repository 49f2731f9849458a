//! Finds a container's main process among the host's, and signals exactly that one.
//!
//! An open `/proc/<pid>` and a pidfd each stand for one process, and fail once it has gone. So a PID
//! that is used again cannot be taken for it.

use std::io;

use keyrail_volume::options::Signal;
use procfs::{
    ProcError,
    process::{Process, all_processes},
};
use rustix::process::{self as os, Pid, PidfdFlags, pidfd_open, pidfd_send_signal};

use super::cgroup::{Membership, Wanted};

#[derive(Debug, thiserror::Error)]
pub enum ProcessError {
    #[error(
        "none of its processes is to be seen: csi-node needs hostPID, and a runtime that is no sandbox"
    )]
    NotFound,
    #[error("cannot read its main process: {0}")]
    Read(#[from] ProcError),
    #[error("{0}. csi-node needs Linux 5.3, the capability KILL, and no AppArmor profile")]
    Signal(io::Error),
}

/// No two processes of one boot have the same. Older ones come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProcessId {
    start_time: u64,
    pid: i32,
}

/// Whether a process catches a signal, or blocks it to read it later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handling {
    Handled,
    Unhandled,
    Unknown,
}

pub struct MainProcess {
    process: Process,
    id: ProcessId,
}

impl MainProcess {
    /// The container's oldest process, since all others were started by it or by `kubectl exec`.
    pub fn find(wanted: &Wanted<'_>, known: Option<ProcessId>) -> Result<Self, ProcessError> {
        let again = |known: ProcessId| {
            Self::inside(wanted, Process::new(known.pid).ok()?).filter(|it| it.id == known)
        };
        if let Some(found) = known.and_then(again) {
            return Ok(found);
        }
        let members = all_processes()?
            .flatten()
            .filter_map(|it| Self::inside(wanted, it));
        members.min_by_key(|it| it.id).ok_or(ProcessError::NotFound)
    }

    fn inside(wanted: &Wanted<'_>, process: Process) -> Option<Self> {
        let cgroups = process.cgroups().ok()?;
        let is_inside = match cgroups
            .0
            .iter()
            .map(|it| wanted.membership(&it.pathname))
            .max()?
        {
            Membership::Inside => true,
            Membership::Outside => false,
            Membership::Unproven => process
                .mountinfo()
                .ok()?
                .iter()
                .any(|it| wanted.is_own_mount(&it.root)),
        };
        let start_time = is_inside.then(|| process.stat().ok())??.starttime;
        Some(Self {
            id: ProcessId {
                start_time,
                pid: process.pid,
            },
            process,
        })
    }

    pub fn id(&self) -> ProcessId {
        self.id
    }

    pub fn handling(&self, signal: Signal) -> Result<Handling, ProcessError> {
        let stat = self.process.stat()?;
        if (stat.sigcatch | stat.blocked) & (1 << (number(signal).as_raw() - 1)) != 0 {
            return Ok(Handling::Handled);
        }
        // While tini and dumb-init wait for signals, the kernel does not show them as blocked.
        Ok(match self.process.wchan().as_deref() {
            Ok(place) if place.contains("sigtimedwait") => Handling::Handled,
            // It is running, or we lack the privilege to see where it waits.
            Ok("0") | Err(_) => Handling::Unknown,
            Ok(_) => Handling::Unhandled,
        })
    }

    pub fn send(&self, signal: Signal) -> Result<(), ProcessError> {
        let failed = |error: rustix::io::Errno| ProcessError::Signal(error.into());
        let pid = Pid::from_raw(self.id.pid).ok_or(ProcessError::NotFound)?;
        let pidfd = pidfd_open(pid, PidfdFlags::empty()).map_err(failed)?;
        // It is still there, so the PID was its own when the pidfd was opened.
        self.process.stat()?;
        pidfd_send_signal(pidfd, number(signal)).map_err(failed)
    }
}

fn number(signal: Signal) -> os::Signal {
    match signal {
        Signal::Hup => os::Signal::HUP,
        Signal::Usr1 => os::Signal::USR1,
        Signal::Usr2 => os::Signal::USR2,
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader},
        os::unix::process::ExitStatusExt,
        process::{Child, Command, Stdio},
    };

    use super::*;

    /// A shell that has run `script`, and waits for input.
    fn shell(script: &str) -> (Child, MainProcess) {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{script}; echo; read line")]);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        BufReader::new(child.stdout.as_mut().unwrap())
            .read_line(&mut String::new())
            .unwrap();
        let process = Process::new(child.id().try_into().unwrap()).unwrap();
        let id = ProcessId {
            start_time: process.stat().unwrap().starttime,
            pid: process.pid,
        };
        (child, MainProcess { process, id })
    }

    #[test]
    fn a_handler_is_seen_and_run() {
        let (mut child, main) = shell("trap 'exit 7' USR1");
        assert_eq!(main.handling(Signal::Usr1).unwrap(), Handling::Handled);
        assert_ne!(main.handling(Signal::Usr2).unwrap(), Handling::Handled);
        main.send(Signal::Usr1).unwrap();
        let _input = child.stdin.take();
        assert_eq!(child.wait().unwrap().code(), Some(7));
    }

    #[test]
    fn the_next_holder_of_a_pid_gets_no_signal() {
        let ((mut gone, mut main), (mut heir, other)) = (shell(":"), shell(":"));
        gone.wait().unwrap();
        main.id.pid = other.id.pid;
        assert!(matches!(
            main.send(Signal::Usr1),
            Err(ProcessError::Read(_))
        ));
        assert_eq!(heir.wait().unwrap().signal(), None);
    }
}
