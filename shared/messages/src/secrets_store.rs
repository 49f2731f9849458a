//! What csi-node tells store-sync about volumes of the Secrets Store driver.

use std::collections::{BTreeMap, BTreeSet};

use keyrail_volume::{File, Notice, ObjectName, PodId};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use crate::{Question, Service, reports::Report, subjects::Topic};

/// Asks store-sync to write a Kubernetes object for one volume. It always travels sealed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SyncVolume {
    /// A token of csi-node's ServiceAccount, which names the caller's node.
    #[serde(serialize_with = "crate::issue::expose")]
    pub token: SecretString,
    /// The Pod, which must be on the caller's node.
    pub pod: PodId,
    /// The volume's name in the Pod's spec.
    pub volume: ObjectName,
    /// The version of the SecretProviderClass that the node used.
    pub class_version: String,
    /// Which object to write.
    pub part: Part,
}

/// An object that store-sync writes for a volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Part {
    /// The SecretProviderClassPodStatus, which records what is mounted.
    Status {
        /// Where the volume is mounted on the node.
        target_path: String,
        /// The version of each object, by its id.
        objects: BTreeMap<String, String>,
    },
    /// A Secret that copies some of the volume's files.
    Secret {
        /// Selects one of the class's `secretObjects`, so a node cannot name any other Secret.
        name: ObjectName,
        /// The mounted files that the Secret's data comes from.
        files: Vec<File>,
        /// The files have just come from the store, so they are newer than what the Secret holds.
        is_fresh: bool,
    },
}

/// Why store-sync has not written the object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum NotSynced {
    /// Something is missing that may yet come, so ask again.
    Waiting(Notice),
    /// Asking again will not help until someone changes something.
    Refused(Notice),
}

impl Question for SyncVolume {
    const SERVICE: Service = Service::Sync;
    type Answer = Result<(), NotSynced>;
}

/// Which CSI drivers and providers are available on one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeCoverage {
    /// The node that reports. Nothing authenticates this name.
    pub node: ObjectName,
    /// The names of the CSI drivers that its csi-node serves.
    pub drivers: BTreeSet<String>,
    /// The names of the providers that answer on their sockets.
    pub providers: BTreeSet<String>,
}

impl NodeCoverage {
    /// How often the report is repeated. It is also sent whenever it changes.
    pub const EVERY: std::time::Duration = std::time::Duration::from_secs(15);
}

impl Report for NodeCoverage {
    const TOPIC: Topic = Topic::NodeCoverage;
}
