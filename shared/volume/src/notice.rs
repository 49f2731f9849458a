use std::fmt;

use serde::{Deserialize, Serialize};

/// Something that a Pod's owner should be told. It becomes an Event on the Pod.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Notice {
    /// The Event's reason. It is text, so that a node can pass on what a newer issuer says.
    pub reason: String,
    /// The cause and the fix. Never a secret.
    pub message: String,
}

impl Notice {
    pub fn new(reason: &'static str, message: impl fmt::Display) -> Self {
        Self {
            reason: reason.to_owned(),
            message: message.to_string(),
        }
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
