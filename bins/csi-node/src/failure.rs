//! Why a publish ended without a volume.

use keyrail_node::kubelet::ForeignTarget;
use keyrail_volume::Notice;
use tonic::{Code, Status};

use crate::volumes::VolumeError;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    BadRequest(&'static str),
    #[error(transparent)]
    ForeignTarget(#[from] ForeignTarget),
    #[error("{0}")]
    BadOptions(Notice),
    #[error("{0}")]
    Refused(Notice),
    /// The call had to end before what it waited for came.
    #[error("{0}")]
    StillWaiting(Notice),
    #[error("the Pod no longer exists")]
    PodIsGone,
    #[error("the Pod is being deleted, and the volume's content cannot be had at once")]
    PodIsDeleting,
    #[error("the volume was unpublished meanwhile")]
    Unpublished,
    #[error(transparent)]
    Volume(#[from] VolumeError),
}

impl Failure {
    /// The Event for the Pod, if there is anything that its owner has not been told.
    pub fn notice(&self) -> Option<Notice> {
        match self {
            Self::BadOptions(notice) | Self::Refused(notice) => Some(notice.clone()),
            Self::Volume(error) => Some(error.notice()),
            _ => None,
        }
    }

    pub fn metric_label(&self) -> &'static str {
        match self {
            Self::BadRequest(_) | Self::ForeignTarget(_) | Self::BadOptions(_) => "invalid",
            Self::Refused(_) => "refused",
            Self::StillWaiting(_) => "still_waiting",
            Self::PodIsGone | Self::PodIsDeleting | Self::Unpublished => "gone",
            Self::Volume(_) => "write_failed",
        }
    }
}

/// Every code is one that the kubelet takes as final. After `UNAVAILABLE` and its like, the kubelet
/// assumes that something may be mounted, and keeps a deleted Pod until it has unmounted that.
impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        let code = match failure {
            Failure::BadRequest(_) | Failure::ForeignTarget(_) | Failure::BadOptions(_) => {
                Code::InvalidArgument
            }
            Failure::Refused(_) | Failure::StillWaiting(_) | Failure::PodIsDeleting => {
                Code::FailedPrecondition
            }
            Failure::PodIsGone | Failure::Unpublished => Code::NotFound,
            Failure::Volume(_) => Code::Internal,
        };
        Self::new(code, failure.to_string())
    }
}
