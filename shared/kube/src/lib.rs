//! Caches of Kubernetes objects, and calls with deadlines.

mod backlog;
mod call;
mod doubt;
pub mod event;
mod mirror;

pub use backlog::work_off;
pub use call::{CallError, NoCluster, annotate, call, connect, save};
pub use doubt::Doubt;
pub use mirror::{Changes, Key, Mirror};
