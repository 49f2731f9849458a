//! What a node says to store-sync about outside stores.

use std::collections::{BTreeMap, BTreeSet};

use keyrail_volume::{File, Notice, ObjectName, PodId};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use crate::{Question, Service, reports::Report, subjects::Topic};

/// Asks for an object to be written for one volume. It always travels sealed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SyncVolume {
    /// As for the issuer: it names the caller's node.
    #[serde(serialize_with = "crate::issue::expose")]
    pub token: SecretString,
    pub pod: PodId,
    pub volume: ObjectName,
    /// The version of the class that the node went by.
    pub class_version: String,
    pub part: Part,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Part {
    Status {
        target_path: String,
        /// The version of each object, by its id.
        objects: BTreeMap<String, String>,
    },
    Secret {
        /// Only picks among the class's `secretObjects`.
        name: ObjectName,
        files: Vec<File>,
        /// The files have just come from the store, so they are newer than what the Secret holds.
        is_fresh: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum NotSynced {
    Waiting(Notice),
    /// Asking again will not help until someone changes something.
    Refused(Notice),
}

impl Question for SyncVolume {
    const SERVICE: Service = Service::Sync;
    type Answer = Result<(), NotSynced>;
}

/// What answers on one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeCoverage {
    pub node: ObjectName,
    pub drivers: BTreeSet<String>,
    pub providers: BTreeSet<String>,
}

impl NodeCoverage {
    /// It is also sent whenever it changes.
    pub const EVERY: std::time::Duration = std::time::Duration::from_secs(15);
}

impl Report for NodeCoverage {
    const TOPIC: Topic = Topic::NodeCoverage;
}
