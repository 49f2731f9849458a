//! Status conditions, in the form that `kubectl wait` reads.

use keyrail_volume::Notice;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    /// `True` or `False`.
    pub status: String,
    pub reason: String,
    pub message: String,
    pub observed_generation: Option<i64>,
    #[schemars(extend("format" = "date-time"))]
    pub last_transition_time: Option<String>,
}

impl Condition {
    /// The condition `Ready`, true for `Ok`. It has a time only if `before` has the same status.
    pub fn ready(state: Result<Notice, Notice>, generation: Option<i64>, before: &[Self]) -> Self {
        let status = if state.is_ok() { "True" } else { "False" }.to_owned();
        let (Ok(Notice { reason, message }) | Err(Notice { reason, message })) = state;
        let unchanged = before
            .iter()
            .find(|old| old.kind == "Ready" && old.status == status);
        let last_transition_time = unchanged.and_then(|old| old.last_transition_time.clone());
        Self {
            kind: "Ready".to_owned(),
            status,
            reason,
            message,
            observed_generation: generation,
            last_transition_time,
        }
    }

    /// Gives `now` to a condition that has just changed.
    pub fn stamp(&mut self, now: k8s_openapi::jiff::Timestamp) {
        self.last_transition_time
            .get_or_insert_with(|| format!("{now:.0}"));
    }
}
