use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Reason;

/// Something that a Pod's owner should be told. It becomes an Event on the Pod.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Notice {
    /// The Event's reason. It is text, so that a node can pass on what a newer issuer says.
    pub reason: String,
    /// The cause and the fix. Never a secret.
    pub message: String,
}

impl Notice {
    /// `message` names the cause and the fix.
    pub fn new(reason: Reason, message: impl fmt::Display) -> Self {
        Self {
            reason: reason.name().to_owned(),
            message: message.to_string(),
        }
    }

    /// Whether it has this reason.
    pub fn is(&self, reason: Reason) -> bool {
        self.reason == reason.name()
    }

    /// Whether it is a temporary state of Keyrail or the cluster, and no fault of the volume.
    pub fn is_transient(&self) -> bool {
        [
            Reason::KeyrailUnavailable,
            Reason::ApiServerUnavailable,
            Reason::Starting,
            Reason::Throttled,
        ]
        .into_iter()
        .any(|reason| self.is(reason))
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
