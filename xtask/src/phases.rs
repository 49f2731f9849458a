//! The phases of a long task: each runs whether or not the last one failed, and is timed.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

struct Phase {
    name: &'static str,
    time: Duration,
    passed: bool,
}

/// Phases may run at the same time, in threads that share this.
pub struct Phases(Mutex<Vec<Phase>>);

impl Phases {
    /// Runs `task`, and prints the times of its phases. It fails if any of them did.
    pub fn report(task: impl FnOnce(&Self)) -> Result<()> {
        let (began, phases) = (Instant::now(), Self(Mutex::default()));
        task(&phases);
        let phases = phases.0.into_inner();
        let mut failed = Vec::new();
        eprintln!();
        for Phase { name, time, passed } in phases.unwrap_or_else(PoisonError::into_inner) {
            let verdict = if passed { "" } else { ": FAILED" };
            eprintln!("{:7.1} s  {name}{verdict}", time.as_secs_f64());
            failed.extend((!passed).then_some(name));
        }
        eprintln!("{:7.1} s  in all", began.elapsed().as_secs_f64());
        ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
        Ok(())
    }

    /// Runs one phase. If it fails, this prints why and returns nothing.
    pub fn run<T>(&self, name: &'static str, work: impl FnOnce() -> Result<T>) -> Option<T> {
        let began = Instant::now();
        let outcome = work().inspect_err(|error| eprintln!("error: {name}: {error:#}"));
        let phase = Phase {
            name,
            time: began.elapsed(),
            passed: outcome.is_ok(),
        };
        let mut phases = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        phases.push(phase);
        outcome.ok()
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn a_failed_phase_fails_the_task_and_stops_no_other() {
        let outcome = Phases::report(|phases| {
            assert_eq!(phases.run::<u8>("first", || bail!("no")), None);
            assert_eq!(phases.run("second", || Ok(2)), Some(2));
        });
        assert_eq!(outcome.unwrap_err().to_string(), "failed: first");
    }
}
