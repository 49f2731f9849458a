//! What csi-node tells the restarter and the issuer of a Pod's programs, in an annotation.
//!
//! The Pod's owner can write it too. So it bears on that Pod's own restart and on a count, and on
//! nothing else.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The annotation whose value is [`Holds`], as JSON.
pub const HOLDS_ANNOTATION: &str = "keyrail.dev/holds";

/// Only a Pod that has a restart time, or has lived through a rotation on demand, has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Holds {
    /// When the first certificate that it holds expires, or loses its CA.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid_until: Option<Timestamp>,
    /// The reason for which a new Pod would not get one of its volumes now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<String>,
    /// For each class, the time of the last withdrawal whose CAs it has dropped.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub dropped: BTreeMap<String, Timestamp>,
}

impl Holds {
    /// `None` if it is missing or unreadable.
    pub fn of(annotations: &BTreeMap<String, String>) -> Option<Self> {
        serde_json::from_str(annotations.get(HOLDS_ANNOTATION)?).ok()
    }
}
