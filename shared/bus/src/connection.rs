use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use async_nats::{ConnectOptions, Event, ServerAddr};
use bytes::Bytes;
use futures::StreamExt;
use keyrail_messages::subjects::Topic;
use keyrail_runtime::{Backoff, Check, Server, seconds_histogram};
use keyrail_volume::Uid;
use prometheus_client::metrics::{
    counter::Counter, family::Family, gauge::Gauge, histogram::Histogram,
};
use tokio::sync::watch;

use crate::{
    AskError, Identity, credentials,
    transport::{Outgoing, Subscription, Transport},
};

/// Three unanswered pings end a connection, so a frozen server is left in about six seconds.
const PING_EVERY: Duration = Duration::from_secs(2);
const CONNECT_TIME: Duration = Duration::from_secs(3);

/// The flags that say where NATS is, and how to authenticate to it.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Bus")]
pub struct BusFlags {
    /// The NATS server [default: tls://nats.NAMESPACE.svc:4222]
    #[arg(long, env = "KEYRAIL_BUS_URL")]
    pub bus_url: Option<ServerAddr>,

    /// Directory with this binary's bus identity
    #[arg(
        long,
        env = "KEYRAIL_BUS_CREDENTIALS",
        default_value = "/var/run/keyrail/bus"
    )]
    pub bus_credentials: PathBuf,

    /// Directory with ca.crt, tls.crt and tls.key for a NATS that is not Keyrail's own
    #[arg(long, env = "KEYRAIL_BUS_TLS")]
    pub bus_tls: Option<PathBuf>,
}

/// A fault in the configuration. A server that cannot be reached is retried instead.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// No URL was given, and the default one for this namespace is not valid.
    #[error("the namespace does not make a NATS address: set --bus-url")]
    Address(#[from] std::io::Error),
    /// The NATS client rejected its options.
    #[error("cannot set up the NATS client")]
    Client(#[from] async_nats::ConnectError),
}

type Labels = [(&'static str, &'static str); 2];

/// A connection to NATS that keeps itself up.
#[derive(Clone)]
pub struct Bus {
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) identity: Identity,
    pub(crate) credentials: PathBuf,
    link: Link,
    pub(crate) questions: Family<Labels, Histogram, fn() -> Histogram>,
    pub(crate) turned_away: Counter,
}

impl Bus {
    /// Returns at once, and connects as soon as the server and the credentials are there.
    pub async fn connect(
        identity: Identity,
        flags: BusFlags,
        process: &Server,
    ) -> Result<Self, ConnectError> {
        let namespace = &process.namespace;
        let server = flags
            .bus_url
            .map_or_else(|| format!("tls://nats.{namespace}.svc:4222").parse(), Ok)?;
        let directory = flags.bus_credentials;
        let (trust, certificate, key) = match &flags.bus_tls {
            Some(own) => (own.join("ca.crt"), own.join("tls.crt"), own.join("tls.key")),
            None => (
                directory.join(credentials::TRUST),
                directory.join(credentials::IDENTITY),
                directory.join(credentials::IDENTITY),
            ),
        };
        let link = Link::new(process);
        let observer = Observer {
            link: link.clone(),
            server: format!("{}:{}", server.host(), server.port()),
            credentials: directory.clone(),
        };
        let client = ConnectOptions::new()
            .name(identity)
            .require_tls(true)
            .add_root_certificates(trust)
            .add_client_certificate(certificate, key)
            .ignore_discovered_servers()
            .retry_on_initial_connect()
            .connection_timeout(CONNECT_TIME)
            .ping_interval(PING_EVERY)
            .reconnect_delay_callback(reconnect_delay)
            .event_callback(move |event| {
                observer.note(&event);
                async {}
            })
            .connect(server)
            .await?;
        Ok(Self::over(client, link, identity, directory, process))
    }

    /// A bus on any transport, whose owner keeps `link` current. `credentials` is the directory
    /// with the identity's files.
    pub fn over(
        transport: impl Transport + 'static,
        link: Link,
        identity: Identity,
        credentials: PathBuf,
        process: &Server,
    ) -> Self {
        Self {
            transport: Arc::new(transport),
            identity,
            credentials,
            link,
            questions: process.metrics.add(
                "bus_question_seconds",
                "Questions asked on the bus",
                Family::new_with_constructor(seconds_histogram as fn() -> Histogram),
            ),
            turned_away: process.metrics.add(
                "bus_turned_away",
                "Questions refused as too many or too large",
                Counter::default(),
            ),
        }
    }

    /// Passes while there is a connection, and otherwise says why there is none.
    pub fn connected(&self) -> &Check {
        &self.link.connected
    }

    /// Signals each new connection. Notifications sent before it may have been missed.
    pub fn connections(&self) -> watch::Receiver<()> {
        self.link.connections.subscribe()
    }

    /// Fails at once while there is no connection. The client would queue for as long as that
    /// lasts.
    pub(crate) fn ensure_connected(&self) -> Result<(), AskError> {
        if self.transport.is_connected() {
            return Ok(());
        }
        let cause = self.connected().cause();
        Err(AskError::BusDown(
            cause.unwrap_or_else(|| "the connection was lost".to_owned()),
        ))
    }

    /// Publishes a message that nobody answers, if there is a connection.
    pub(crate) async fn notify(&self, subject: String, payload: Bytes) {
        if self.transport.is_connected() {
            let message = Outgoing {
                subject,
                payload,
                ..Outgoing::default()
            };
            let _ = self.transport.publish(message).await;
        }
    }

    /// Sends a notification, best effort. Receivers also poll, so a lost one only delays them.
    pub async fn announce(&self, topic: Topic, about: &Uid) {
        self.notify(topic.subject(about), Bytes::new()).await;
    }

    /// Subscribes to notifications about one object. Returns `None` while there is no connection.
    pub async fn listen(&self, topic: Topic, about: &Uid) -> Option<Notifications> {
        self.ensure_connected().ok()?;
        let subscribing = self.transport.subscribe(topic.subject(about), None);
        let subscribed = tokio::time::timeout(CONNECT_TIME, subscribing).await;
        subscribed.ok()?.ok().map(Notifications)
    }
}

/// The first try is at once.
fn reconnect_delay(attempt: usize) -> Duration {
    const RECONNECT: Backoff = Backoff {
        first: Duration::from_millis(200),
        longest: Duration::from_secs(2),
    };
    let failures = attempt.saturating_sub(1).try_into().unwrap_or(u32::MAX);
    RECONNECT.widely_jittered(failures, fastrand::f64())
}

/// A subscription from [`Bus::listen`]. Dropping it unsubscribes.
pub struct Notifications(Subscription);

impl Notifications {
    /// Waits for the next notification, or for ever if the subscription has ended.
    pub async fn next(&mut self) {
        if self.0.next().await.is_none() {
            std::future::pending().await
        }
    }

    /// Like [`Self::next`], for what [`Bus::listen`] returned. With no subscription, it waits for
    /// ever.
    pub async fn next_of(subscription: &mut Option<Self>) {
        match subscription {
            Some(notifications) => notifications.next().await,
            None => std::future::pending().await,
        }
    }
}

/// Whether a bus has its connection, for readiness, metrics and those who catch up after a gap.
#[derive(Clone)]
pub struct Link {
    is_connected: Gauge,
    connected: Check,
    connections: watch::Sender<()>,
}

impl Link {
    /// A link that is down.
    pub fn new(process: &Server) -> Self {
        Self {
            is_connected: process.metrics.add(
                "bus_connected",
                "1 while connected to NATS",
                Gauge::default(),
            ),
            connected: Check::detached("bus"),
            connections: watch::Sender::new(()),
        }
    }

    /// Notes a new connection.
    pub fn up(&self) {
        self.is_connected.set(1);
        self.connected.pass();
        self.connections.send_replace(());
    }

    /// Notes why there is no connection.
    pub fn down(&self, cause: impl fmt::Display) {
        self.is_connected.set(0);
        self.connected.pend(cause);
    }
}

/// Turns the client's events into the reason why there is no connection.
struct Observer {
    link: Link,
    server: String,
    credentials: PathBuf,
}

impl Observer {
    fn note(&self, event: &Event) {
        let Self { link, server, .. } = self;
        match event {
            Event::Connected => link.up(),
            Event::Disconnected => {
                link.down(format_args!("the connection to NATS at {server} was lost"));
            }
            Event::ClientError(error) => {
                match credentials::read(&self.credentials, credentials::IDENTITY) {
                    Ok(_) => link.down(format_args!("cannot connect to NATS at {server}: {error}")),
                    Err(missing) => link.down(missing),
                }
            }
            Event::ServerError(_) | Event::SlowConsumer(_) => {
                tracing::warn!(%event, "trouble on the bus")
            }
            _ => {}
        }
    }
}
