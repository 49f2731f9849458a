//! The HTTPS server, and how it stops without failing a call.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::DefaultBodyLimit,
    http::{HeaderValue, header::CONNECTION},
    middleware::map_response,
    response::Response,
    serve::Listener,
};
use keyrail_runtime::CancellationToken;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::serving::Serving;

/// Time for the API server to learn that this Pod has left its Service.
const LAME_DUCK: Duration = Duration::from_secs(5);
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// A conversion carries a whole list of objects.
const MAX_BODY: usize = 32 << 20;

pub async fn serve(
    tcp: TcpListener,
    serving: Arc<Serving>,
    routes: Router,
    stop: CancellationToken,
) {
    let stopping = stop.clone();
    // While stopping, ask the API server to close each connection. It would otherwise reuse one,
    // and lose the call that is in flight when we exit.
    let send_away = move |mut response: Response| {
        if stopping.is_cancelled() {
            response
                .headers_mut()
                .insert(CONNECTION, HeaderValue::from_static("close"));
        }
        std::future::ready(response)
    };
    let routes = routes
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(map_response(send_away));
    let drained = async move {
        stop.cancelled().await;
        sleep(LAME_DUCK).await;
    };
    // It retries every error of the listener, and so has none of its own.
    let _ = axum::serve(
        Tls {
            tcp,
            serving,
            handshakes: JoinSet::new(),
        },
        routes,
    )
    .with_graceful_shutdown(drained)
    .await;
}

struct Tls {
    tcp: TcpListener,
    serving: Arc<Serving>,
    /// Handshakes run concurrently, so that a silent client delays no other.
    handshakes: JoinSet<Option<(TlsStream<TcpStream>, SocketAddr)>>,
}

impl Listener for Tls {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            tokio::select! {
                (stream, peer) = Listener::accept(&mut self.tcp) => {
                    self.handshakes.spawn(shake_hands(self.serving.clone(), stream, peer));
                }
                Some(done) = self.handshakes.join_next() => {
                    if let Ok(Some(connection)) = done {
                        return connection;
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}

async fn shake_hands(
    serving: Arc<Serving>,
    stream: TcpStream,
    peer: SocketAddr,
) -> Option<(TlsStream<TcpStream>, SocketAddr)> {
    stream.set_nodelay(true).ok()?;
    let shaken = timeout(
        HANDSHAKE_TIME,
        TlsAcceptor::from(serving.config()?).accept(stream),
    )
    .await
    .ok()?;
    Some((
        shaken
            .inspect_err(|error| tracing::debug!(%peer, %error, "a TLS handshake failed"))
            .ok()?,
        peer,
    ))
}
