//! Status conditions, in the form that `kubectl wait` reads.

use keyrail_volume::{Notice, Reason};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One aspect of an object's state.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The aspect that it reports on, such as `Ready`.
    #[serde(rename = "type")]
    pub kind: String,
    /// `True` or `False`.
    pub status: String,
    /// Why it has this status, as one word in CamelCase.
    pub reason: String,
    /// The same for people to read. For a fault, it has the cause and the fix.
    pub message: String,
    /// The `metadata.generation` of the object that it was worked out from.
    pub observed_generation: Option<i64>,
    /// When `status` last changed.
    #[schemars(extend("format" = "date-time"))]
    pub last_transition_time: Option<String>,
}

impl Condition {
    /// Whether it has this reason.
    pub fn has_reason(&self, reason: Reason) -> bool {
        self.reason == reason.name()
    }

    /// The condition `Ready`, which is true for `Ok`.
    ///
    /// It keeps the transition time from `before` if the status is unchanged. Otherwise it has none
    /// until [`Self::stamp`] is called.
    pub fn ready(state: Result<Notice, Notice>, generation: Option<i64>, before: &[Self]) -> Self {
        Self::of("Ready", state, generation, before)
    }

    /// Like [`Self::ready`], for a condition of any type.
    pub fn of(
        kind: &str,
        state: Result<Notice, Notice>,
        generation: Option<i64>,
        before: &[Self],
    ) -> Self {
        let status = if state.is_ok() { "True" } else { "False" }.to_owned();
        let (Ok(Notice {
            reason, message, ..
        })
        | Err(Notice {
            reason, message, ..
        })) = state;
        let unchanged = before
            .iter()
            .find(|old| old.kind == kind && old.status == status);
        let last_transition_time = unchanged.and_then(|old| old.last_transition_time.clone());
        Self {
            kind: kind.to_owned(),
            status,
            reason,
            message,
            observed_generation: generation,
            last_transition_time,
        }
    }

    /// Sets the transition time to `now`, unless it has one.
    pub fn stamp(&mut self, now: k8s_openapi::jiff::Timestamp) {
        self.last_transition_time
            .get_or_insert_with(|| format!("{now:.0}"));
    }
}
