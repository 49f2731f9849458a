//! The tenants of a long run, and the checks on them. Chaos and the soak share them.

pub mod churn;
pub mod hostility;
mod logs;
mod peers;
mod quiet;

pub use self::{logs::Logs, peers::Peers, quiet::Quiet};
