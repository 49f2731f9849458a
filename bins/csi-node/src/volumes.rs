//! The volumes on this node, and the records that say what state each is in.
//!
//! A record is written before its volume is touched, and again when the files are whole. So after
//! a crash at any point, a half-made volume is known for what it is.

mod backing;
pub mod certificate;
mod error;
mod files;
mod handle;
mod holding;
mod lock;
mod mount_point;
mod opens;
mod record;
mod records;
mod registry;
mod space;
mod swap;
#[cfg(test)]
mod tests;
mod unrecorded;
mod written;

pub use self::{
    backing::Backing,
    error::VolumeError,
    files::{issued::Filling, provided::MAX_BYTES},
    handle::{Filled, VolumeHandle, VolumeState},
    holding::{Cause, Deadline, Holding, Older, Part, Read},
    record::{Fetch, Mount, Record},
    registry::Volumes,
    swap::Swap,
    unrecorded::VolumeData,
};
