//! Whether one process gets through to one server.

use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Open,
    /// Connections end, and new ones are refused at once.
    Refused,
    /// Packets vanish, so only a timeout tells.
    Silent,
}

/// One process's way to one server.
pub type Line = watch::Receiver<Reach>;

/// A line that never fails.
pub fn open_line() -> Line {
    watch::channel(Reach::Open).1
}
