//! Runs other programs, with errors that say what ran and what it complained of.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::thread;

use anyhow::{Context, Result, ensure};

pub trait Run {
    /// Runs with the user's terminal as output.
    fn run(&mut self) -> Result<()>;
    /// Runs silently, and returns the standard output.
    fn read(&mut self) -> Result<String>;
    /// Like `read`, with `input` as the standard input.
    fn feed(&mut self, input: &[u8]) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.pipe(input)?).into_owned())
    }
    /// Like `feed`, for output that is not text.
    fn pipe(&mut self, input: &[u8]) -> Result<Vec<u8>>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self
            .status()
            .with_context(|| format!("cannot start `{}`", describe(self)))?;
        ensure!(status.success(), "`{}` failed ({status})", describe(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self
            .output()
            .with_context(|| format!("cannot start `{}`", describe(self)))?;
        Ok(String::from_utf8_lossy(&stdout_of(self, output)?).into_owned())
    }

    fn pipe(&mut self, input: &[u8]) -> Result<Vec<u8>> {
        self.stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = self
            .spawn()
            .with_context(|| format!("cannot start `{}`", describe(self)))?;
        let mut stdin = child
            .stdin
            .take()
            .context("the child has no standard input")?;
        let output = thread::scope(|scope| {
            // A program that stops reading explains itself better than the broken pipe would.
            scope.spawn(move || stdin.write_all(input).ok());
            child.wait_with_output()
        })?;
        stdout_of(self, output)
    }
}

fn stdout_of(command: &Command, output: Output) -> Result<Vec<u8>> {
    ensure!(
        output.status.success(),
        "`{}` failed ({}): {}",
        describe(command),
        output.status,
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(output.stdout)
}

fn describe(command: &Command) -> String {
    let program = Path::new(command.get_program())
        .file_name()
        .unwrap_or_default();
    let words = std::iter::once(program).chain(command.get_args());
    words
        .map(|word| word.to_string_lossy())
        .collect::<Vec<_>>()
        .join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_larger_than_a_pipe_does_not_deadlock() {
        let input = "x".repeat(1 << 20);
        assert_eq!(Command::new("cat").feed(input.as_bytes()).unwrap(), input);
    }

    #[test]
    fn failure_names_the_command() {
        let error = Command::new("false").arg("now").read().unwrap_err();
        assert!(
            error.to_string().starts_with("`false now` failed"),
            "{error}"
        );
    }
}
