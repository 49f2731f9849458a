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
    /// The name of a [`Detail`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

/// Which of a reason's causes it is, where a program has to tell them apart. An Event has it as an
/// annotation, so that nobody reads it from the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// Of `WaitingForClass`: the class does not exist.
    NoSuchClass,
    /// Of `NotAllowed`: the namespace may not use the class at all.
    NamespaceNotAdmitted,
    /// Of `SubPathMount`: the Pod has outlived its restart time.
    Overdue,
}

impl Detail {
    /// As messages and Events have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoSuchClass => "NoSuchClass",
            Self::NamespaceNotAdmitted => "NamespaceNotAdmitted",
            Self::Overdue => "Overdue",
        }
    }
}

impl Notice {
    /// `message` names the cause and the fix.
    pub fn new(reason: Reason, message: impl fmt::Display) -> Self {
        Self {
            reason: reason.name().to_owned(),
            message: message.to_string(),
            detail: None,
        }
    }

    /// Says which of its reason's causes it is.
    pub fn with(mut self, detail: Detail) -> Self {
        self.detail = Some(detail.name().to_owned());
        self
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
