//! Rate limits, queues and budgets that share a process fairly among its users.
//!
//! A user is a name: nearly always a namespace, and sometimes a node.

#![warn(missing_docs)]

mod budget;
mod queue;
mod rate_limit;
pub mod weight;

pub use budget::{Budget, OverBudget, Reservation};
pub use queue::{FairQueue, Permit};
pub use rate_limit::RateLimit;
