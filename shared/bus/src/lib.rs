//! Carries the messages of `keyrail-messages` over NATS: connecting, asking, answering and sealing.

#![warn(missing_docs)]
// The simulation runs this crate, so it reads the time from `keyrail_runtime::clock`.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod admission;
mod ask;
mod connection;
pub mod credentials;
mod pass;
mod report;
mod respond;
mod retries;
pub mod seal;
mod trace;
pub mod transport;

pub use ask::AskError;
pub use connection::{Bus, BusFlags, ConnectError, Link, Notifications};
pub use keyrail_messages::{Identity, MAX_MESSAGE, Question, Service};
pub use retries::Retries;
pub use trace::TraceId;

mod header {
    /// Milliseconds until the caller stops waiting.
    pub const TIME_LEFT: &str = "Keyrail-Time-Left";
    /// The digest of the question that this answers. All nodes share an inbox prefix, so without it
    /// a node could have the answer to its own question delivered to another node.
    pub const ANSWERS: &str = "Keyrail-Answers";
    /// Why there is no answer. It is not authenticated, so it is only shown and never acted on.
    pub const FAULT: &str = "Keyrail-Fault";
    /// Sent with a fault: the responder is overloaded, and has dropped this copy of the question.
    pub const BUSY: &str = "Keyrail-Busy";
    /// The caller has sent this question before.
    pub const REPEAT: &str = "Keyrail-Repeat";
    /// The caller would rather be refused than delay another's question.
    pub const CAN_WAIT: &str = "Keyrail-Can-Wait";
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
