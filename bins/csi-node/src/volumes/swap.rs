//! What a record keeps so that no reload signal is lost, whenever csi-node stops.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use keyrail_runtime::clock;
use serde::{Deserialize, Serialize};

/// The last time that a volume's files were replaced while it was in use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Swap {
    /// When the new files were all in place.
    pub at: Timestamp,
    /// The containers that need no more telling, by name.
    pub signalled: BTreeSet<String>,
    /// Those of them whose main process does not handle the signal.
    pub ignored_by: BTreeSet<String>,
    /// When each container last got a signal, for this swap or an earlier one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sent_at: BTreeMap<String, Timestamp>,
    /// The containers that have ended after a signal, and so get no other.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub killed: BTreeSet<String>,
}

impl Swap {
    /// A swap that ends now.
    pub fn after(last: Option<&Self>) -> Self {
        Self {
            at: clock::now(),
            signalled: BTreeSet::new(),
            ignored_by: BTreeSet::new(),
            ..last.cloned().unwrap_or_default()
        }
    }

    /// Whether the container has had a signal for it, and is not known to be deaf to that.
    pub fn has_reached(&self, container: &str) -> bool {
        self.signalled.contains(container) && !self.ignored_by.contains(container)
    }
}
