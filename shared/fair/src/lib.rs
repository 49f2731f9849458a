//! Rate limits, queues and budgets that share a process fairly among its users.
//!
//! A user is a name: nearly always a namespace, and sometimes a node.

#![warn(missing_docs)]
// The simulation runs this crate, so it reads no clock that the simulation cannot steer.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod budget;
mod queue;
mod rate_limit;
pub mod weight;

pub use budget::{Budget, OverBudget, Reservation};
pub use queue::{FairQueue, Permit};
pub use rate_limit::RateLimit;
