//! What csi-node's two drivers have in common, beyond what all of Keyrail's have.

use keyrail_node::driver::{Failure, Request};
use keyrail_volume::ObjectName;

use crate::volumes::{Mount, Record, VolumeError};

/// How a volume came to have its files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mounted {
    /// It had them already.
    Kept,
    /// Another driver wrote them.
    Adopted,
    Issued,
    /// The issuer gave a deleting Pod a short-lived certificate.
    Throwaway,
    /// csi-node signed a deleting Pod's certificate itself, as the issuer gave none in time.
    SelfSigned,
    /// A Secrets Store provider fetched them.
    Provided,
}

impl Mounted {
    pub fn metric_label(self) -> &'static str {
        match self {
            Self::Kept => "kept",
            Self::Adopted => "adopted",
            Self::Issued => "issued",
            Self::Throwaway => "throwaway",
            Self::SelfSigned => "self_signed",
            Self::Provided => "provided",
        }
    }
}

/// A record for the volume that `request` asks for, which has no files yet.
pub fn new_record(request: &Request, volume: &ObjectName) -> Record {
    let mount = Mount {
        target: request.target.clone(),
        volume_id: request.volume_id.clone(),
        group: request.group,
    };
    Record::new(&mount, &request.pod, volume)
}

impl From<VolumeError> for Failure {
    fn from(error: VolumeError) -> Self {
        Self::WriteFailed(error.notice())
    }
}
