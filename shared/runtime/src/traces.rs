//! OpenTelemetry traces. Without an endpoint nothing is recorded, and these functions do nothing.

use anyhow::Context as _;
use opentelemetry::{
    Context,
    trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// A place in a trace, as W3C trace context has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub trace: u128,
    pub span: u64,
    pub is_sampled: bool,
}

pub fn position_of(span: &Span) -> Option<Position> {
    let context = span.context().span().span_context().clone();
    context.is_valid().then(|| Position {
        trace: u128::from_be_bytes(context.trace_id().to_bytes()),
        span: u64::from_be_bytes(context.span_id().to_bytes()),
        is_sampled: context.is_sampled(),
    })
}

/// Makes `span`, which has not been entered yet, the child of one in another process.
pub fn continue_from(span: &Span, parent: Position) {
    let flags = TraceFlags::default().with_sampled(parent.is_sampled);
    let parent = SpanContext::new(
        TraceId::from(parent.trace),
        SpanId::from(parent.span),
        flags,
        true,
        TraceState::default(),
    );
    // It fails only when nothing is recorded.
    let _ = span.set_parent(Context::new().with_remote_span_context(parent));
}

/// Call this inside the runtime, which the exporter's connection runs on.
pub(crate) fn exporter(endpoint: &str) -> anyhow::Result<SdkTracerProvider> {
    let exporter = SpanExporter::builder()
        .with_tonic()
        .with_endpoint(endpoint.trim())
        .build();
    let exporter =
        exporter.context("cannot export traces: write --otlp-endpoint as http://HOST:4317")?;
    let program = std::env::current_exe()
        .ok()
        .and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned()));
    let resource = Resource::builder()
        .with_service_name(format!("keyrail-{}", program.unwrap_or_default()))
        .build();
    Ok(SdkTracerProvider::builder()
        .with_batch_exporter(exporter)
        .with_resource(resource)
        .build())
}
