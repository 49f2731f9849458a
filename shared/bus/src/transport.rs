//! What carries the bus's messages: NATS, or a simulation's stand-in for it.

use async_nats::{Client, Message, connection::State};
use async_trait::async_trait;
use futures::{StreamExt, stream::BoxStream};

/// The messages on a subject. Dropping it unsubscribes.
pub type Subscription = BoxStream<'static, Message>;

/// A message or a subscription that the client has not taken.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct TransportError(pub String);

/// One client's connection to core NATS.
#[async_trait]
pub trait Transport: Send + Sync {
    /// Whether there is a connection now. Subscriptions outlast its loss.
    fn is_connected(&self) -> bool;

    /// Sends a message, at most once. If it has a reply subject and nobody is subscribed, that
    /// subject gets a message with the status "no responders".
    async fn publish(&self, message: Outgoing) -> Result<(), TransportError>;

    /// Subscribes to a subject, which may have wildcards. Of the subscribers in one `group`, only
    /// one gets each message.
    async fn subscribe(
        &self,
        subject: String,
        group: Option<String>,
    ) -> Result<Subscription, TransportError>;

    /// Waits until all that was published has been sent.
    async fn flush(&self);
}

/// A message to be published.
#[derive(Clone, Debug, Default)]
pub struct Outgoing {
    /// Where it goes.
    pub subject: String,
    /// Where its answer is to go.
    pub reply: Option<String>,
    /// None are sent if this is empty.
    pub headers: async_nats::HeaderMap,
    /// Its body.
    pub payload: bytes::Bytes,
}

#[async_trait]
impl Transport for Client {
    fn is_connected(&self) -> bool {
        self.connection_state() == State::Connected
    }

    async fn publish(&self, message: Outgoing) -> Result<(), TransportError> {
        let Outgoing {
            subject,
            reply,
            headers,
            payload,
        } = message;
        let sent = match reply {
            Some(reply) => {
                self.publish_with_reply_and_headers(subject, reply, headers, payload)
                    .await
            }
            None => self.publish_with_headers(subject, headers, payload).await,
        };
        sent.map_err(|error| TransportError(error.to_string()))
    }

    async fn subscribe(
        &self,
        subject: String,
        group: Option<String>,
    ) -> Result<Subscription, TransportError> {
        let subscribed = match group {
            Some(group) => self.queue_subscribe(subject, group).await,
            None => Client::subscribe(self, subject).await,
        };
        subscribed
            .map(StreamExt::boxed)
            .map_err(|error| TransportError(error.to_string()))
    }

    async fn flush(&self) {
        let _ = Client::flush(self).await;
    }
}
