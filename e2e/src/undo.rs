//! Puts back what a test changed in the cluster that all tests share.

use std::process::Command;

use crate::output;

/// A command that is run when this is dropped, also by a failing test.
#[must_use]
pub struct Undo(Command);

impl Undo {
    /// With these arguments for `kubectl`.
    pub fn new(arguments: &[&str]) -> Self {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(arguments);
        Self(kubectl)
    }

    pub fn by(command: Command) -> Self {
        Self(command)
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        if let Err(error) = output(&mut self.0) {
            eprintln!("{error}");
        }
    }
}
