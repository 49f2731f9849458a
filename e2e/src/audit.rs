//! The API server's own account of who called it.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
};

use serde_json::Value;

use crate::{SYSTEM, cluster::state_file};

/// A place in the audit log.
pub struct Mark(u64);

impl Mark {
    pub fn now() -> Self {
        Self(state_file("audit.log").metadata().unwrap().len())
    }

    /// The calls of one of Keyrail's ServiceAccounts since the mark. A watch is there from when it
    /// starts.
    pub fn calls_by(&self, account: &str) -> Vec<Value> {
        let (mut log, mut lines) = (File::open(state_file("audit.log")).unwrap(), String::new());
        log.seek(SeekFrom::Start(self.0)).unwrap();
        log.read_to_string(&mut lines).unwrap();
        let user = format!("\"username\":\"system:serviceaccount:{SYSTEM}:{account}\"");
        lines
            .lines()
            .filter(|line| line.contains(&user))
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    }

    /// Those of its calls that would change something other than its Lease.
    pub fn writes_by(&self, account: &str) -> Vec<Value> {
        let mut calls = self.calls_by(account);
        calls.retain(|call| {
            !["get", "list", "watch"]
                .iter()
                .any(|verb| call["verb"] == *verb)
                && call["objectRef"]["resource"] != "leases"
        });
        calls
    }

    pub fn calls_from(&self, node: &str) -> Vec<Value> {
        let is_from_node = |call: &Value| {
            call["user"]["extra"]["authentication.kubernetes.io/node-name"][0] == node
        };
        self.calls_by("csi-node")
            .into_iter()
            .filter(is_from_node)
            .collect()
    }
}
