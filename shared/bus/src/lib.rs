//! Keyrail's messages, and how they travel over NATS.
//!
//! Every exchange is one question and one prompt answer, which may be "not yet, because…".

mod ask;
pub mod classes;
mod connection;
pub mod credentials;
pub mod issue;
pub mod keytabs;
pub mod listeners;
mod pace;
pub mod reports;
mod respond;
pub mod seal;
pub mod store;
pub mod subjects;
mod trace;
mod triage;

pub use ask::{AskError, UNAVAILABLE};
pub use connection::{Bus, BusFlags, ConnectError, Notifications};
pub use pace::Pace;
use serde::{Serialize, de::DeserializeOwned};
pub use subjects::{Identity, Service};
pub use trace::TraceId;

/// Room for a whole Secret, in base64.
pub const MAX_MESSAGE: usize = 2 << 20;

/// A message that is answered. Both it and its answer may only ever gain optional fields.
pub trait Question: Serialize + DeserializeOwned + Send + 'static {
    const SERVICE: Service;
    type Answer: Serialize + DeserializeOwned + Send;
}

mod header {
    /// Milliseconds until the caller stops waiting.
    pub const TIME_LEFT: &str = "Keyrail-Time-Left";
    /// The digest of the question. All nodes share an inbox prefix, so one could otherwise have
    /// the answer to its own question delivered to another.
    pub const ANSWERS: &str = "Keyrail-Answers";
    /// Why there is no answer. Nothing vouches for it, so it is only ever shown.
    pub const FAULT: &str = "Keyrail-Fault";
    /// Beside a fault: the responder is overloaded, and will do nothing for this copy of the question.
    pub const BUSY: &str = "Keyrail-Busy";
    /// The caller has sent this question before.
    pub const REPEAT: &str = "Keyrail-Repeat";
    pub const TRACE: &str = "traceparent";

    pub fn digest(question: &[u8]) -> String {
        hex::encode(aws_lc_rs::digest::digest(
            &aws_lc_rs::digest::SHA256,
            question,
        ))
    }

    pub fn get<'a>(message: &'a async_nats::Message, name: &'static str) -> Option<&'a str> {
        message
            .headers
            .as_ref()?
            .get(name)
            .map(|value| value.as_str())
    }
}
