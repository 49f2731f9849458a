//! What a record keeps so that no reload signal is lost, whenever csi-node stops.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keyrail_runtime::clock;
use serde::{Deserialize, Serialize};

/// The last time that a volume's files were replaced while it was in use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Swap {
    /// When the new files were all in place.
    pub at: Timestamp,
    /// The containers that have been told, by name.
    pub signalled: BTreeSet<String>,
    /// Those of them whose main process did not handle the signal.
    pub ignored_by: BTreeSet<String>,
}

impl Swap {
    pub fn now() -> Self {
        Self {
            at: clock::now(),
            signalled: BTreeSet::new(),
            ignored_by: BTreeSet::new(),
        }
    }
}
