//! Why a volume or its record cannot be written, with the fix.

use std::{
    io,
    path::{Path, PathBuf},
};

use keyrail_fair::OverBudget;
use keyrail_node::kubelet::is_disk_fault;
use keyrail_volume::{Notice, ObjectName, Reason};

use super::mount_point::is_mount_point;

pub const DRAIN_FIRST: &str = ". Run csi-node privileged until the node has been drained";

/// What failed, as the verb of the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(super) enum Action {
    Clear,
    Create,
    Fill,
    Mount,
    Open,
    Read,
    Remove,
    #[strum(to_string = "set the group of")]
    SetGroup,
    Unmount,
    #[strum(to_string = "work on")]
    WorkOn,
    Write,
    #[strum(to_string = "write to")]
    WriteTo,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}{}", path.display(), self.fix())]
pub struct VolumeError {
    action: Action,
    path: PathBuf,
    cause: io::Error,
}

impl VolumeError {
    pub(super) fn of(action: Action, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self {
            action,
            path: path.to_owned(),
            cause,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.cause.kind() == io::ErrorKind::NotFound
    }

    pub(super) fn is_disk_fault(&self) -> bool {
        is_disk_fault(&self.cause)
    }

    pub fn notice(&self) -> Notice {
        match self
            .cause
            .get_ref()
            .and_then(|cause| cause.downcast_ref::<NoSpace>())
        {
            Some(cause) => Notice::new(Reason::OverBudget, cause),
            None => Notice::new(Reason::WriteFailed, self),
        }
    }

    fn fix(&self) -> &'static str {
        match self.cause.kind() {
            io::ErrorKind::PermissionDenied if self.action == Action::Mount => {
                ". Run csi-node privileged, or set --unprivileged"
            }
            io::ErrorKind::PermissionDenied if self.action == Action::Unmount => DRAIN_FIRST,
            io::ErrorKind::StorageFull
                if self.action == Action::WriteTo && is_mount_point(&self.path) =>
            {
                ". Free some space in the volume, or raise csi-node's --volume-size-limit"
            }
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                ". Free some space on the disk that holds the kubelet's directory"
            }
            io::ErrorKind::ReadOnlyFilesystem => {
                ". Repair the disk that holds the kubelet's directory, or drain the node"
            }
            io::ErrorKind::NotFound => {
                ". Check that csi-node's --kubelet-dir is mounted from the host"
            }
            _ => "",
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "it needs {} KiB, and the volumes of namespace {namespace} hold {} of the {} MiB that they may on this node: use \
     fewer or smaller ones, or raise csi-node's --volume-budget and its memory limit",
    needs >> 10, over.holds >> 20, over.may_hold >> 20
)]
pub struct NoSpace {
    pub namespace: ObjectName,
    pub needs: u64,
    pub over: OverBudget,
}
