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

/// The reasons that Keyrail's own code acts on. Any other reason is only ever shown to people.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// Keyrail or the API server is at fault, and not the volume.
    Unavailable,
    /// The API server is down, and this replica has not cached what it needs, such as the review of
    /// its caller's token.
    ApiServerDown,
    /// A watch has not finished its first list, so nothing is known of its objects yet.
    Starting,
    /// A namespace or node is over its rate limit.
    Throttled,
    /// A namespace has used up its share of a resource, such as a cache's memory.
    OverBudget,
    /// A class's CA is gone from its Secret, or a retired one has come back.
    CaLost,
    /// A class's CA Secret is missing, unreadable or retired.
    WaitingForCa,
    /// A class serves, with a CA that some clients refuse.
    CaFlawed,
    /// A root that was supplied is not in the trust bundle.
    TrustRootSkipped,
    /// The class does not exist, or not every server has seen it yet.
    WaitingForClass,
    /// Work on a keytab has not failed, and only needs more time.
    WaitingForKdc,
    /// A Secrets Store provider answered with an error.
    ProviderFailed,
    /// A class's policy forbids the namespace, or a name.
    NotAllowed,
    /// A node's token is not accepted.
    NodeNotAuthenticated,
}

impl Reason {
    /// As Events, conditions and messages spell it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Unavailable => "KeyrailUnavailable",
            Self::ApiServerDown => "ApiServerUnavailable",
            Self::Starting => "Starting",
            Self::Throttled => "Throttled",
            Self::OverBudget => "OverBudget",
            Self::CaLost => "CaLost",
            Self::WaitingForCa => "WaitingForCa",
            Self::CaFlawed => "CaFlawed",
            Self::TrustRootSkipped => "TrustRootSkipped",
            Self::WaitingForClass => "WaitingForClass",
            Self::WaitingForKdc => "WaitingForKdc",
            Self::ProviderFailed => "ProviderFailed",
            Self::NotAllowed => "NotAllowed",
            Self::NodeNotAuthenticated => "NodeNotAuthenticated",
        }
    }
}

impl Notice {
    /// With a reason that is only shown to people.
    pub fn new(reason: &'static str, message: impl fmt::Display) -> Self {
        Self {
            reason: reason.to_owned(),
            message: message.to_string(),
        }
    }

    /// With a reason that code acts on.
    pub fn of(reason: Reason, message: impl fmt::Display) -> Self {
        Self::new(reason.name(), message)
    }

    /// Whether it has this reason.
    pub fn is(&self, reason: Reason) -> bool {
        self.reason == reason.name()
    }

    /// Whether it is a temporary state of Keyrail or the cluster, and no fault of the volume.
    pub fn is_transient(&self) -> bool {
        [
            Reason::Unavailable,
            Reason::ApiServerDown,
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
