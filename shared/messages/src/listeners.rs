//! Questions for the listener-resolver.

use std::collections::BTreeMap;

use keyrail_volume::{Notice, ObjectName, PodId, address::ListenerAddresses};
use serde::{Deserialize, Serialize};

use crate::{Question, Service};

/// The listener volumes of one Pod that a question is about.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListenerVolumes {
    /// The Pod that has the volumes.
    pub pod: PodId,
    /// The volumes' names in the Pod's spec.
    pub volumes: Vec<ObjectName>,
    /// The name of each volume's claim, by which its Listener is found. Only the issuer sends them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub claims: BTreeMap<ObjectName, String>,
}

/// An answer that may be "not yet". Several services use it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Resolution<T> {
    /// What was asked for.
    Ready(T),
    /// Why there is no result yet. The caller asks again.
    Waiting(Notice),
}

/// Asks whether the volumes have addresses yet. Nodes can read each other's unsealed answers, so
/// the answer does not list them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AreListenersReady(pub ListenerVolumes);

/// A plain "yes". It is a struct so that a later release can add fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Present {}

impl Question for AreListenersReady {
    const SERVICE: Service = Service::ListenersReady;
    type Answer = Resolution<Present>;
}

/// Asks for the volumes' addresses. Only the issuer may ask.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WhichAddresses(pub ListenerVolumes);

/// The answer to [`WhichAddresses`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resolved {
    /// The addresses of each listener volume.
    pub addresses: ListenerAddresses,
}

impl Question for WhichAddresses {
    const SERVICE: Service = Service::ListenerAddresses;
    type Answer = Resolution<Resolved>;
}

impl<T> Resolution<T> {
    /// Turns `Waiting` into an error, for use with `?`.
    pub fn into_result(self) -> Result<T, Notice> {
        match self {
            Self::Ready(value) => Ok(value),
            Self::Waiting(cause) => Err(cause),
        }
    }
}

impl<T> From<Result<T, Notice>> for Resolution<T> {
    fn from(result: Result<T, Notice>) -> Self {
        result.map_or_else(Self::Waiting, Self::Ready)
    }
}
