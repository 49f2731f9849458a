//! A stand-in for NATS, which can also lose and delay messages. It checks no permissions.

use std::{sync::Arc, time::Duration};

use async_nats::{Message, StatusCode};
use async_trait::async_trait;
use futures::StreamExt;
use keyrail_bus::{
    Identity,
    transport::{Outgoing, Subscription, Transport, TransportError},
};
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::sleep};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::reach::{Line, Reach};

const LATENCY: Duration = Duration::from_millis(1);

/// What goes wrong between all clients. By default, nothing does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trouble {
    /// The share of all messages that is lost.
    pub loss: f64,
    /// Every message that is neither a request nor an answer is lost.
    pub loses_notifications: bool,
    /// Each message is late by up to this, so messages also overtake each other.
    pub longest_delay: Duration,
}

#[derive(Default)]
pub struct Nats {
    pub trouble: Mutex<Trouble>,
    subscribers: Mutex<Vec<Subscriber>>,
}

struct Subscriber {
    subject: String,
    group: Option<String>,
    line: Line,
    messages: mpsc::UnboundedSender<Message>,
}

pub struct Connection {
    nats: Arc<Nats>,
    line: Line,
}

impl Nats {
    pub fn connect(self: &Arc<Self>, line: Line) -> Connection {
        Connection {
            nats: self.clone(),
            line,
        }
    }

    /// Whether a question would now be delivered to this responder.
    pub fn reaches(&self, responder: Identity) -> bool {
        let is_open = |it: &Subscriber| *it.line.borrow() == Reach::Open;
        let group = Some(responder.to_string());
        let subscribers = self.subscribers.lock();
        subscribers
            .iter()
            .any(|it| it.group == group && is_open(it))
    }

    fn route(&self, message: Message) {
        let mut subscribers = self.subscribers.lock();
        subscribers.retain(|it| !it.messages.is_closed());
        // The server takes a silent client for a connected one, and gives it its share.
        let mut interested: Vec<_> = subscribers
            .iter()
            .filter(|it| matches(&it.subject, &message.subject))
            .filter(|it| *it.line.borrow() != Reach::Refused)
            .collect();
        if let ([], Some(reply)) = (interested.as_slice(), message.reply.as_deref()) {
            drop(subscribers);
            return self.route(no_responders(reply));
        }
        fastrand::shuffle(&mut interested);
        let mut served = Vec::new();
        for subscriber in interested {
            if subscriber.group.is_some() && served.contains(&&subscriber.group) {
                continue;
            }
            served.push(&subscriber.group);
            if *subscriber.line.borrow() == Reach::Open {
                let _ = subscriber.messages.send(message.clone());
            }
        }
    }
}

#[async_trait]
impl Transport for Connection {
    fn is_connected(&self) -> bool {
        *self.line.borrow() != Reach::Refused
    }

    async fn publish(&self, message: Outgoing) -> Result<(), TransportError> {
        let (nats, trouble) = (self.nats.clone(), *self.nats.trouble.lock());
        let is_notification = message.headers.is_empty();
        let is_lost = *self.line.borrow() != Reach::Open
            || fastrand::f64() < trouble.loss
            || (is_notification && trouble.loses_notifications);
        if !is_lost {
            tokio::spawn(async move {
                sleep(LATENCY + trouble.longest_delay.mul_f64(fastrand::f64())).await;
                nats.route(received(message));
            });
        }
        Ok(())
    }

    async fn subscribe(
        &self,
        subject: String,
        group: Option<String>,
    ) -> Result<Subscription, TransportError> {
        let (messages, subscription) = mpsc::unbounded_channel();
        self.nats.subscribers.lock().push(Subscriber {
            subject,
            group,
            line: self.line.clone(),
            messages,
        });
        Ok(UnboundedReceiverStream::new(subscription).boxed())
    }

    async fn flush(&self) {}
}

fn received(message: Outgoing) -> Message {
    Message {
        subject: message.subject.into(),
        reply: message.reply.map(Into::into),
        length: message.payload.len(),
        payload: message.payload,
        headers: Some(message.headers).filter(|it| !it.is_empty()),
        status: None,
        description: None,
    }
}

fn no_responders(inbox: &str) -> Message {
    Message {
        status: Some(StatusCode::NO_RESPONDERS),
        ..received(Outgoing {
            subject: inbox.to_owned(),
            ..Outgoing::default()
        })
    }
}

/// `*` stands for one token. Keyrail uses no other wildcard.
fn matches(pattern: &str, subject: &str) -> bool {
    match pattern.strip_suffix('*') {
        Some(stem) => subject
            .strip_prefix(stem)
            .is_some_and(|last| !last.contains('.')),
        None => pattern == subject,
    }
}
