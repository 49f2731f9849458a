//! The issuers' audit records, read from the nodes' log files as a log shipper reads them.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{Read, Seek},
    path::{Path, PathBuf},
};

use anyhow::Context;
use serde_json::Value;

use crate::{SYSTEM, eventually, state_file};

/// The files stay open, so a Pod's records outlive it.
#[derive(Default)]
pub struct Records(HashMap<PathBuf, File>);

impl Records {
    /// Opens the logs of containers that have started since the last call.
    pub fn follow(&mut self) {
        for node in ["node1", "node2"] {
            let pid = fs::read_to_string(state_file(&format!("pids/{node}.pid"))).unwrap();
            let is_issuer = |pod: &PathBuf| {
                pod.to_string_lossy()
                    .contains(&format!("/{SYSTEM}_issuer-"))
            };
            let pods = entries(format!("/proc/{}/root/var/log/pods", pid.trim()));
            for log in pods.filter(is_issuer).flat_map(entries).flat_map(entries) {
                if let Ok(file) = File::open(&log) {
                    self.0.entry(log).or_insert(file);
                }
            }
        }
    }

    pub fn all(&mut self) -> Vec<Value> {
        self.follow();
        let mut records = Vec::new();
        for file in self.0.values_mut() {
            let mut text = String::new();
            file.rewind()
                .and_then(|()| file.read_to_string(&mut text))
                .unwrap();
            let lines = text
                .lines()
                .filter_map(|line| line.split_once(" stdout F "));
            records.extend(lines.filter_map(|(_, json)| serde_json::from_str(json).ok()));
        }
        records
    }

    /// Waits for a record of this Pod with this outcome.
    pub async fn of(pod: &Value, outcome: &str) -> Value {
        let mut records = Self::default();
        eventually(&format!("a record that says {outcome}"), async || {
            let fits =
                |it: &Value| it["pod"]["uid"] == pod["metadata"]["uid"] && it["outcome"] == outcome;
            records
                .all()
                .into_iter()
                .find(fits)
                .context("there is none")
        })
        .await
    }
}

/// The kubelet may remove any of them meanwhile.
fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}
