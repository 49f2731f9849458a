//! Keyrail's logs as the nodes keep them, which needs no API server and includes containers that
//! have ended.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    fs::File,
    io::{Read, Seek, SeekFrom},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use jiff::Timestamp;

use crate::{leaks::NEVER_LOGGED, node_files};

/// In seconds. Faults can hide a deletion from csi-node for a while, but a call that ignored one
/// would last 120.
const LONGEST_HOLD: f64 = 80.0;

#[derive(Default)]
pub struct Logs {
    deletions: RefCell<HashMap<String, Timestamp>>,
    longest_hold: Cell<Option<f64>>,
    /// How far each log has been read, by its Pod's directory and its inode, which a rotation
    /// keeps.
    read: RefCell<HashMap<(PathBuf, u64), u64>>,
}

impl Logs {
    pub fn note_deletion(&self, namespace: &str) {
        self.deletions
            .borrow_mut()
            .insert(namespace.to_owned(), Timestamp::now());
    }

    pub fn longest_hold(&self) -> Option<f64> {
        self.longest_hold.get()
    }

    pub fn check(&self) {
        for node in ["node1", "node2"] {
            let logs = node_files::logs(node, "");
            assert!(!logs.is_empty(), "{node} has no log of Keyrail's");
            for log in logs {
                let text = self.new_lines(&log).unwrap_or_default();
                assert_eq!(
                    NEVER_LOGGED.iter().find(|words| text.contains(*words)),
                    None,
                    "in {}",
                    log.display()
                );
                for (line, held) in text
                    .lines()
                    .filter_map(|line| Some((line, self.held_after_deletion(line)?)))
                {
                    assert!(
                        held < LONGEST_HOLD,
                        "a deleting Pod waited for {held} s: {line}"
                    );
                    self.longest_hold
                        .update(|longest| Some(longest.unwrap_or(0.0).max(held)));
                }
            }
        }
    }

    fn new_lines(&self, log: &Path) -> Option<String> {
        let (mut file, mut text, mut read) =
            (File::open(log).ok()?, String::new(), self.read.borrow_mut());
        let position = read
            .entry((log.parent()?.to_owned(), file.metadata().ok()?.ino()))
            .or_default();
        file.seek(SeekFrom::Start(*position))
            .and_then(|_| file.read_to_string(&mut text))
            .ok()?;
        text.truncate(text.rfind('\n')? + 1);
        *position += text.len() as u64;
        Some(text)
    }

    /// For a line that ends a call, the seconds for which that call was open after its namespace
    /// was deleted.
    fn held_after_deletion(&self, line: &str) -> Option<f64> {
        let (namespace, rest) = line.split_once("published pod=")?.1.split_once('/')?;
        let ended: Timestamp = line.split(' ').next()?.parse().ok()?;
        let since_deletion = ended
            .duration_since(*self.deletions.borrow().get(namespace)?)
            .as_secs_f64();
        // Any smaller unit counts as nothing.
        let elapsed = rest
            .rsplit_once("elapsed=")?
            .1
            .trim_end_matches('s')
            .parse()
            .unwrap_or(0.0);
        (since_deletion >= 0.0).then_some(since_deletion.min(elapsed))
    }
}
