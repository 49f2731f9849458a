//! Restarts daemons that end, so that a test can restart one by killing it.

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitOptions, wait};

use crate::daemon::Daemon;
use crate::state::State;

/// Keeps a daemon that cannot start from taking a whole core.
const LEAST_TIME_BETWEEN_STARTS: Duration = Duration::from_secs(1);

pub struct Supervisor<'a> {
    state: &'a State,
    running: HashMap<Pid, (Daemon, Instant)>,
}

impl<'a> Supervisor<'a> {
    pub fn new(state: &'a State) -> Self {
        Self {
            state,
            running: HashMap::new(),
        }
    }

    pub fn start(&mut self, daemon: Daemon) -> Result<()> {
        let child = daemon.spawn(self.state)?;
        self.running
            .insert(Pid::from_child(&child), (daemon, Instant::now()));
        Ok(())
    }

    /// Reaps every child, as the first process of a PID namespace must: orphans land here too.
    pub fn run(mut self) -> Result<()> {
        loop {
            let ended = retry_on_intr(|| wait(WaitOptions::empty())).context("cannot wait")?;
            let Some((daemon, started)) = ended.and_then(|(pid, _)| self.running.remove(&pid))
            else {
                continue;
            };
            eprintln!(
                "{} ended after {:.1?}; starting it again",
                daemon.name,
                started.elapsed()
            );
            thread::sleep(LEAST_TIME_BETWEEN_STARTS.saturating_sub(started.elapsed()));
            self.start(daemon)?;
        }
    }
}
