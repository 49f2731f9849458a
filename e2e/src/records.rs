//! The issuers' audit records, read from the nodes' log files as a log shipper reads them.

use std::io::{Read, Seek};

use anyhow::Context;
use serde_json::Value;

use crate::{PodLogs, eventually};

/// The files stay open, so a Pod's records outlive it.
#[derive(Default)]
pub struct Records(PodLogs);

impl Records {
    pub fn all(&mut self) -> Vec<Value> {
        self.0.follow("issuer-");
        let mut records = Vec::new();
        for mut file in self.0.files() {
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
