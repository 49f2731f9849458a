//! Events, and the one recorder that writes them.
//!
//! kube's recorder folds Events that differ only in their message, which would hide a changed
//! cause.

mod recent;
mod recorder;

use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;

pub use self::recorder::Recorder;

/// Events expire, so a cause that lasts is written again after this long.
pub const REPEAT_AFTER: Duration = Duration::from_secs(600);

/// The annotation that says which of its reason's causes an Event has.
pub const DETAIL: &str = "keyrail.dev/detail";

/// Something that an object's owner is to be told.
#[derive(Clone, Debug)]
pub struct Event {
    about: ObjectReference,
    part: String,
    kind: Kind,
    reason: String,
    message: String,
    detail: Option<String>,
    reworded_after: Option<Duration>,
    shared: Option<u64>,
}

/// What an [`Event`] means for the earlier ones about the same thing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A warning that stands beside the others.
    Warning,
    /// A warning of what is awaited. It replaces earlier waits, which are news if they come back.
    Wait,
    /// Something has happened as it should.
    Normal,
    /// The earlier warnings have ended, and are news if they come back.
    Recovery,
}

impl Event {
    /// `message` names the cause and the fix, and never a secret.
    pub fn new(
        kind: Kind,
        about: ObjectReference,
        reason: impl ToString,
        message: impl ToString,
    ) -> Self {
        Self {
            about,
            part: String::new(),
            kind,
            reason: reason.to_string(),
            message: message.to_string(),
            detail: None,
            reworded_after: None,
            shared: None,
        }
    }

    /// An Event of [`Kind::Warning`].
    pub fn warning(about: ObjectReference, reason: impl ToString, message: impl ToString) -> Self {
        Self::new(Kind::Warning, about, reason, message)
    }

    /// Gives it the annotation [`DETAIL`], if there is a value.
    pub fn with_detail(mut self, detail: Option<String>) -> Self {
        self.detail = detail;
        self
    }

    /// Makes it about one part of the object, such as a volume, and so independent of the others.
    pub fn of_part(mut self, part: impl ToString) -> Self {
        self.part = part.to_string();
        self
    }

    /// For a cause whose words keep changing, as with a time or a request id in them. New words for
    /// the same reason are news only after `pause`.
    pub fn reworded_after(mut self, pause: Duration) -> Self {
        self.reworded_after = Some(pause);
        self
    }

    /// For what several replicas may say. They make one Event for each `occasion`, since its name
    /// follows from that and its content. So it is written again only once it has expired.
    pub fn shared(mut self, occasion: u64) -> Self {
        self.shared = Some(occasion);
        self
    }

    fn namespace(&self) -> &str {
        self.about.namespace.as_deref().unwrap_or("default")
    }
}
