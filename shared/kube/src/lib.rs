//! Caches of Kubernetes objects, and calls with deadlines.

#![warn(missing_docs)]
// The simulation runs this crate, so it reads the time from `keyrail_runtime::clock`.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod annotate;
mod call;
pub mod event;
pub mod json;
mod mirror;
mod omission;
mod on_demand;
mod read;
mod staleness;
mod work_queue;

pub use annotate::{Seen, annotate};
pub use call::{CallError, NoCluster, call, client, connect, save};
pub use json::Unreadable;
pub use mirror::{Changes, Key, Mirror, Quota};
pub use omission::{Omission, report_omissions};
pub use on_demand::{NotLoaded, OnDemand};
pub use read::{Identity, Item, Reader};
pub use staleness::Staleness;
pub use work_queue::{next_second, or_next_second, run_fair_work_queue, run_work_queue};
