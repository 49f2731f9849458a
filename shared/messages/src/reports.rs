//! What binaries report of their own state. A report is only a hint, and never grants anything.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::subjects::Topic;

/// A message that is published without expecting an answer, and may be lost.
pub trait Report: Serialize + DeserializeOwned {
    /// Who may send it, and who receives it.
    const TOPIC: Topic;
}

/// From the conversion-webhook that holds the Lease.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ConversionState {
    /// The sender's identity in the Lease.
    pub lease_holder: String,
    /// What is wrong with the CRD or its stored objects.
    pub trouble: Option<String>,
}

impl Report for ConversionState {
    const TOPIC: Topic = Topic::ConversionState;
}
