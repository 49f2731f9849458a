//! The HTTP port for probes and metrics.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    response::IntoResponse,
    routing::get,
};
use tokio::net::TcpListener;

use crate::Server;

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
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .with_state(server);
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!(%error, "probes and metrics are no longer served");
    }
}

async fn ready(State(server): State<Server>) -> (StatusCode, String) {
    let pending = if server.stop.is_cancelled() { vec!["stopping".to_owned()] } else { server.readiness.pending() };
    if pending.is_empty() {
        (StatusCode::OK, "ok\n".to_owned())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, pending.join("\n") + "\n")
    }
}

async fn metrics(State(server): State<Server>) -> impl IntoResponse {
    let content_type = [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
    server.metrics.encode().map(|text| (content_type, text)).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}
