//! What Keyrail's binaries say to each other. `keyrail-bus` carries it.
//!
//! Every exchange is one question and one prompt answer, which may be "not yet, because…". Messages
//! are JSON, and only ever gain optional fields, so neighbouring releases work together.

#![warn(missing_docs)]
// Messages are plain data: a time in one comes from its sender, never from a clock read here.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod classes;
mod decode;
pub mod follow;
pub mod issue;
pub mod keytabs;
pub mod listeners;
pub mod reports;
pub mod secrets_store;
pub mod subjects;
pub mod svids;
pub mod trust;

pub use decode::{DecodeError, decode};
use serde::{Serialize, de::DeserializeOwned};
pub use subjects::{Identity, Service};

/// The longest message, in bytes. It has room for a whole Secret in base64.
pub const MAX_MESSAGE: usize = 2 << 20;

/// A message that is answered.
pub trait Question: Serialize + DeserializeOwned + Send + 'static {
    /// Who may ask it, and who answers.
    const SERVICE: Service;
    /// What comes back.
    type Answer: Serialize + DeserializeOwned + Send;

    /// Whether another replica may have a better answer, which is then worth waiting for.
    fn is_provisional(_answer: &Self::Answer) -> bool {
        false
    }
}
