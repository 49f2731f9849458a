//! A class's root in Vault or OpenBao, and the intermediates that this replica signs with.
//!
//! Only the keeper talks to Vault. A mount reads what it has left in memory, and so never waits.

mod class;
mod client;
mod fault;
mod gauges;
pub mod keeper;
pub mod roots;
mod settings;
mod tokens;
mod upstream;

pub use self::{
    settings::Vault,
    tokens::{TokenFlags, Tokens},
    upstream::{Intermediate, Observed, Upstream},
};
