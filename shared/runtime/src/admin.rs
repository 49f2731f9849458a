//! The HTTP port for probes and metrics.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use axum::{
    Router,
    extract::{Path, State},
    http::{StatusCode, header},
    response::IntoResponse,
    routing::get,
};
use prometheus_client::metrics::gauge::Gauge;
use tokio::net::TcpListener;

use crate::Server;

type Page = Box<dyn Fn(&str) -> String + Send + Sync>;

/// A server's own pages, at `/<kind>/<name>`. Anyone who reaches the port can read them.
#[derive(Clone, Default)]
pub struct Pages(Arc<parking_lot::RwLock<Vec<(&'static str, Page)>>>);

impl Pages {
    /// Serves `/<kind>/<name>` with the text that `page` returns for the name.
    pub fn add(&self, kind: &'static str, page: impl Fn(&str) -> String + Send + Sync + 'static) {
        self.0.write().push((kind, Box::new(page)));
    }
}

async fn page(
    State(server): State<Server>,
    Path((kind, name)): Path<(String, String)>,
) -> Result<String, StatusCode> {
    server
        .pages
        .0
        .read()
        .iter()
        .find(|(known, _)| *known == kind)
        .map(|(_, page)| page(&name))
        .ok_or(StatusCode::NOT_FOUND)
}

/// Binds `address`. `[::]` means every address, also on a host that has no IPv6.
pub async fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        bound => bound,
    }
}

pub(crate) async fn serve(listener: TcpListener, server: Server) {
    let tasks: Gauge = server
        .metrics
        .add("tasks", "Async tasks that are alive", Gauge::default());
    let metrics = move |server| {
        tasks.set(
            tokio::runtime::Handle::current()
                .metrics()
                .num_alive_tasks()
                .try_into()
                .unwrap_or(i64::MAX),
        );
        metrics(server)
    };
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .route("/{kind}/{name}", get(page))
        .with_state(server);
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!(%error, "probes and metrics are no longer served");
    }
}

async fn ready(State(server): State<Server>) -> (StatusCode, String) {
    let pending = if server.stop.is_cancelled() {
        vec!["stopping".to_owned()]
    } else {
        server.readiness.pending()
    };
    if pending.is_empty() {
        (StatusCode::OK, "ok\n".to_owned())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, pending.join("\n") + "\n")
    }
}

async fn metrics(State(server): State<Server>) -> impl IntoResponse {
    let content_type = [(
        header::CONTENT_TYPE,
        "application/openmetrics-text; version=1.0.0; charset=utf-8",
    )];
    server
        .metrics
        .encode()
        .map(|text| (content_type, text))
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}
