//! Caches of Kubernetes objects, and calls with deadlines.

mod annotate;
mod backlog;
mod call;
mod doubt;
pub mod event;
mod mirror;

pub use annotate::{Seen, annotate};
pub use backlog::work_off;
pub use call::{CallError, NoCluster, call, connect, save};
pub use doubt::Doubt;
pub use mirror::{Changes, Key, Mirror};
