//! How far a long list has come. Only a terminal is told.

use std::io::{IsTerminal, stderr};

const CLEAR_LINE: &str = "\r\x1b[K";

/// Dropping it clears its line.
#[derive(Default)]
pub struct Progress(u32);

impl Progress {
    pub fn add(&mut self, count: u32, plural: &str) {
        if stderr().is_terminal() {
            self.0 = self.0.saturating_add(count);
            eprint!("{CLEAR_LINE}read {} {plural}", self.0);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.0 > 0 {
            eprint!("{CLEAR_LINE}");
        }
    }
}
