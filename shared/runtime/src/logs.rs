use std::io::{self, IsTerminal};

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::Level;
use tracing_subscriber::{
    Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt,
};

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct LogFlags {
    /// How log lines are written
    #[arg(
        long,
        env = "KEYRAIL_LOG_FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    log_format: Format,

    /// One of error, warn, info, debug and trace
    #[arg(long, env = "KEYRAIL_LOG_LEVEL", default_value = "info")]
    log_level: Level,

    /// An OpenTelemetry collector for traces, as http://HOST:4317
    #[arg(long, env = "KEYRAIL_OTLP_ENDPOINT")]
    otlp_endpoint: Option<String>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

/// Libraries that see requests and responses, and may print them when they are chatty.
const TRANSPORTS: [&str; 10] = [
    "async_nats",
    "axum",
    "h2",
    "hyper",
    "kube_runtime",
    "loona_hpack",
    "rustls",
    "tokio_rustls",
    "tonic",
    "tower",
];

impl LogFlags {
    /// Logs work even if this fails.
    pub(crate) fn install(&self) -> anyhow::Result<Option<SdkTracerProvider>> {
        let lines = fmt::layer()
            .with_writer(io::stderr)
            .with_ansi(io::stderr().is_terminal());
        let lines = match self.log_format {
            Format::Text => lines.boxed(),
            Format::Json => lines
                .json()
                .flatten_event(true)
                .with_span_list(false)
                .boxed(),
        };
        let exporter = self
            .otlp_endpoint
            .as_deref()
            .map(crate::traces::exporter)
            .transpose();
        let tracer = exporter
            .iter()
            .flatten()
            .next()
            .map(|exporter| exporter.tracer("keyrail"));
        let spans = tracer.map(|tracer| {
            tracing_opentelemetry::layer()
                .with_tracer(tracer)
                .with_filter(filter(Level::INFO))
        });
        tracing_subscriber::registry()
            .with(lines.with_filter(filter(self.log_level)))
            .with(spans)
            .init();
        exporter
    }
}

fn filter(level: Level) -> Targets {
    Targets::new()
        .with_default(level)
        .with_targets(TRANSPORTS.map(|library| (library, level.min(Level::WARN))))
        // It prints a body that it cannot parse, which could be a Secret. Its errors reach us
        // anyway.
        .with_target("kube_client", tracing::level_filters::LevelFilter::OFF)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_level_opens_our_logs_but_not_those_that_carry_payloads() {
        let filter = filter(Level::TRACE);
        assert!(filter.would_enable("csi_node::call", &Level::TRACE));
        assert!(!filter.would_enable("h2::codec", &Level::DEBUG));
        assert!(!filter.would_enable("kube_client::client", &Level::WARN));
    }
}
