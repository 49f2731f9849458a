//! What the issuer tells others about classes.

use keyrail_volume::{ObjectName, PodId};
use serde::{Deserialize, Serialize};

use crate::{
    Question, Service,
    listeners::{Present, Resolution},
    reports::Report,
    subjects::Topic,
};

/// Could this class serve a Pod in this namespace now? The answer says nothing of other namespaces'
/// Secrets.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CanServe {
    /// The SecretClass's name.
    pub class: ObjectName,
    /// The namespace that the Pod would be in.
    pub namespace: ObjectName,
    /// The Pod would use the class as the signer of a `podCertificate`.
    #[serde(
        default,
        rename = "asSigner",
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub as_signer: bool,
    /// The Pod's socket names no class. The issuer's default then stands in for `class`.
    #[serde(
        default,
        rename = "isDefaultSocket",
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub is_default_socket: bool,
}

impl Question for CanServe {
    const SERVICE: Service = Service::CanServe;
    type Answer = Resolution<Present>;
}

/// On which nodes could this volume be mounted?
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WhichNodes {
    /// The Pod that has the volume.
    pub pod: PodId,
    /// The volume's name in the Pod's spec.
    pub volume: ObjectName,
}

/// The answer to [`WhichNodes`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// The names of the nodes that will do, or `None` if any will.
    pub nodes: Option<Vec<String>>,
}

impl Question for WhichNodes {
    const SERVICE: Service = Service::Placement;
    type Answer = Resolution<Placement>;
}

/// What the class gives to volumes may have changed. Each issuer says so when it has seen the
/// change itself.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ClassChanged {
    /// The SecretClass's name.
    pub class: ObjectName,
    /// Set when only this namespace's volumes are affected.
    pub namespace: Option<ObjectName>,
}

impl Report for ClassChanged {
    const TOPIC: Topic = Topic::ClassChanged;
}
