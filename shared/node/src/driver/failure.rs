//! Why a publish ended without a volume.

use keyrail_volume::{Notice, Reason};
use tonic::{Code, Status};

use crate::kubelet::ForeignTarget;

/// Why a publish ended without a volume.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The call lacks something that a kubelet sends.
    #[error("{0}")]
    BadRequest(&'static str),
    /// The target is not in a Pod's directory.
    #[error(transparent)]
    ForeignTarget(#[from] ForeignTarget),
    /// The Pod does not declare the volume. This says where it would.
    #[error("the volume is not in the Pod's own spec: ask for it under {0}")]
    NotInSpec(&'static str),
    /// The volume's options are wrong.
    #[error("{0}")]
    BadOptions(Notice),
    /// Waiting will not help until someone changes something.
    #[error("{0}")]
    Refused(Notice),
    /// The call had to end before what it waited for came.
    #[error("{0}")]
    StillWaiting(Notice),
    /// No volume is needed any more.
    #[error("the Pod no longer exists, or is being deleted")]
    PodIsGone,
    /// The Pod must not be kept from going.
    #[error("the Pod is being deleted, and the volume's content cannot be had at once")]
    PodIsDeleting,
    /// The kubelet has taken its call back.
    #[error("the volume was unpublished meanwhile")]
    Unpublished,
    /// The node's disk or memory did not take the volume.
    #[error("{0}")]
    WriteFailed(Notice),
}

impl Failure {
    /// For a call that a stop of the process, or a hang-up, ends before it has had to wait.
    pub fn ended_early() -> Self {
        let cause = "the node's driver had to end the call early: the kubelet calls again";
        Self::StillWaiting(Notice::new(Reason::KeyrailUnavailable, cause))
    }

    /// The Event for the Pod, if there is anything that its owner has not been told.
    pub(super) fn notice(&self) -> Option<&Notice> {
        match self {
            Self::BadOptions(it) | Self::Refused(it) | Self::WriteFailed(it) => Some(it),
            _ => None,
        }
    }

    pub(super) fn metric_label(&self) -> &'static str {
        match self {
            Self::BadRequest(_)
            | Self::ForeignTarget(_)
            | Self::NotInSpec(_)
            | Self::BadOptions(_) => "invalid",
            Self::Refused(_) => "refused",
            Self::StillWaiting(_) => "still_waiting",
            Self::PodIsGone | Self::PodIsDeleting | Self::Unpublished => "gone",
            Self::WriteFailed(_) => "write_failed",
        }
    }
}

/// Every code is one that the kubelet takes as final. After `UNAVAILABLE` and its like, the kubelet
/// assumes that something may be mounted, and keeps a deleted Pod until it has unmounted that.
impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        let code = match failure {
            Failure::BadRequest(_)
            | Failure::ForeignTarget(_)
            | Failure::NotInSpec(_)
            | Failure::BadOptions(_) => Code::InvalidArgument,
            Failure::Refused(_) | Failure::StillWaiting(_) | Failure::PodIsDeleting => {
                Code::FailedPrecondition
            }
            Failure::PodIsGone | Failure::Unpublished => Code::NotFound,
            Failure::WriteFailed(_) => Code::Internal,
        };
        Self::new(code, failure.to_string())
    }
}
