//! The skeleton of a Keyrail server: flags, logs, probes, metrics and a graceful stop.

#![warn(missing_docs)]

mod admin;
mod backoff;
pub mod clock;
mod gauges;
mod logs;
mod metrics;
mod readiness;
pub mod traces;

use std::{net::SocketAddr, process::ExitCode, time::Duration};

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
pub use tokio_util::sync::CancellationToken;

pub use admin::{Pages, listen};
pub use backoff::Backoff;
pub use gauges::{ByNamespace, Counted, Gauges};
pub use metrics::{Metrics, seconds_histogram};
pub use readiness::{Check, Readiness};

/// Shorter than the Pods' termination grace period, so that a stuck stop is still logged.
const STOP_TIME: Duration = Duration::from_secs(20);

/// The flags that every server has.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Process")]
pub struct ServerFlags {
    /// Namespace that Keyrail is installed in
    #[arg(long, env = "KEYRAIL_NAMESPACE", default_value = "keyrail-system")]
    pub namespace: String,

    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, env = "KEYRAIL_ADMIN_ADDRESS", default_value = "[::]:8080")]
    admin_address: SocketAddr,

    #[command(flatten)]
    logs: logs::LogFlags,
}

/// What [`run`] hands to a server. Clones share their state.
#[derive(Clone, Default)]
pub struct Server {
    /// The namespace that Keyrail is installed in.
    pub namespace: String,
    /// The checks behind `/readyz`.
    pub readiness: Readiness,
    /// The registry behind `/metrics`.
    pub metrics: Metrics,
    /// Further pages on the admin port.
    pub pages: Pages,
    /// Cancelled by SIGTERM or SIGINT. The server then finishes its work and returns.
    pub stop: CancellationToken,
}

/// Runs `serve` as the whole life of the process.
pub fn run(flags: ServerFlags, serve: impl AsyncFnOnce(Server) -> anyhow::Result<()>) -> ExitCode {
    // A task that dies quietly would leave a stale cache behind healthy probes.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!(%panic, "stopping on a bug");
        std::process::abort();
    }));
    // An error only means that a provider is installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();

    let runtime = runtime();
    let traces = {
        let _inside = runtime.as_ref().map(tokio::runtime::Runtime::enter);
        flags.logs.install()
    };
    let outcome = runtime.and_then(|runtime| {
        let traces = traces?;
        let outcome = runtime.block_on(live(flags, serve));
        traces.inspect(|traces| drop(traces.shutdown_with_timeout(Duration::from_secs(1))));
        runtime.shutdown_timeout(Duration::from_secs(1));
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn runtime() -> anyhow::Result<tokio::runtime::Runtime> {
    // A thread for each core of a large node would cost memory, and have nothing to do.
    let threads = std::thread::available_parallelism()
        .map_or(1, usize::from)
        .min(8);
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .enable_all()
        .build()
        .context("cannot start threads")
}

async fn live(
    flags: ServerFlags,
    serve: impl AsyncFnOnce(Server) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let mut signalled = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let server = Server {
        namespace: flags.namespace,
        ..Server::default()
    };
    let address = flags.admin_address;
    let listener = listen(address)
        .await
        .with_context(|| format!("cannot listen on {address}: set --admin-address"))?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), admin = %listener.local_addr()?, "starting");
    tokio::spawn(admin::serve(listener, server.clone()));

    let stop = server.stop.clone();
    let overdue = async {
        signalled().await;
        tracing::info!("stopping");
        stop.cancel();
        tokio::time::timeout(STOP_TIME, signalled()).await
    };
    tokio::select! {
        outcome = serve(server) => outcome,
        _ = overdue => anyhow::bail!("stopped before the work in hand was finished"),
    }
}
