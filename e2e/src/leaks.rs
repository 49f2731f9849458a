//! What no log may hold.

use std::{
    fs::File,
    io::Seek,
    process::{Command, Stdio},
};

/// A PEM key, the same in base64, the start of any JSON Web Token, and a panic.
pub(crate) const NEVER_LOGGED: [&str; 4] = [
    "PRIVATE KEY",
    "LS0tLS1CRUdJTiBQUklWQVRF",
    "eyJhbGciOi",
    "stopping on a bug",
];

/// The first of `more`, or of what no log may hold, that is in `log`.
pub fn leak_in(log: &File, more: &[&str]) -> Option<String> {
    first_in(log, &[&NEVER_LOGGED, more].concat())
}

/// It runs grep, because logs have megabytes and tests are not optimised.
pub(crate) fn first_in(mut log: &File, words: &[&str]) -> Option<String> {
    log.rewind().unwrap();
    let patterns = words.iter().flat_map(|it| ["-e", it]);
    let found = Command::new("grep")
        .args(["--text", "--fixed-strings", "--only-matching", "-m1"])
        .args(patterns)
        .stdin(log.try_clone().unwrap())
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    assert!(matches!(found.status.code(), Some(0 | 1)), "grep failed");
    let found = String::from_utf8_lossy(&found.stdout);
    found.lines().next().map(str::to_owned)
}
