//! Questions for the listener-resolver.

use keyrail_volume::{Notice, ObjectName, PodId, address::ListenerAddresses};
use serde::{Deserialize, Serialize};

use crate::{Question, Service};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListenerVolumes {
    pub pod: PodId,
    pub volumes: Vec<ObjectName>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Resolution<T> {
    Ready(T),
    Waiting(Notice),
}

/// Are the addresses there? Nodes can overhear each other, so the answer does not say which they are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AreListenersReady(pub ListenerVolumes);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Present {}

impl Question for AreListenersReady {
    const SERVICE: Service = Service::ListenersReady;
    type Answer = Resolution<Present>;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WhichAddresses(pub ListenerVolumes);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resolved {
    pub addresses: ListenerAddresses,
}

impl Question for WhichAddresses {
    const SERVICE: Service = Service::ListenerAddresses;
    type Answer = Resolution<Resolved>;
}

impl<T> Resolution<T> {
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
