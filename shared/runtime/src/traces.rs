//! OpenTelemetry traces. Without an endpoint nothing is recorded, and these functions do nothing.

use std::collections::HashMap;

use anyhow::Context as _;
use opentelemetry::{
    Context,
    propagation::TextMapPropagator,
    trace::{SpanContext, TraceContextExt, TraceFlags, TraceState},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{Resource, propagation::TraceContextPropagator, trace::SdkTracerProvider};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

const HEADER: &str = "traceparent";

/// A place in a trace, as W3C trace context has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// The trace's id.
    pub trace: u128,
    /// The id of a span within that trace.
    pub span: u64,
    /// Whether the trace is being recorded.
    pub is_sampled: bool,
}

impl Position {
    /// Reads a `traceparent` header.
    pub fn from_header(header: &str) -> Option<Self> {
        let headers = HashMap::from([(HEADER.to_owned(), header.to_owned())]);
        Self::of(&TraceContextPropagator::new().extract_with_context(&Context::new(), &headers))
    }

    /// Formats it as a `traceparent` header.
    pub fn to_header(self) -> String {
        let mut headers = HashMap::new();
        TraceContextPropagator::new().inject_context(&self.to_context(), &mut headers);
        headers.remove(HEADER).unwrap_or_default()
    }

    fn of(context: &Context) -> Option<Self> {
        let span = context.span().span_context().clone();
        span.is_valid().then(|| Self {
            trace: u128::from_be_bytes(span.trace_id().to_bytes()),
            span: u64::from_be_bytes(span.span_id().to_bytes()),
            is_sampled: span.is_sampled(),
        })
    }

    fn to_context(self) -> Context {
        let flags = TraceFlags::default().with_sampled(self.is_sampled);
        let span = SpanContext::new(
            self.trace.into(),
            self.span.into(),
            flags,
            true,
            TraceState::default(),
        );
        Context::new().with_remote_span_context(span)
    }
}

/// Where `span` is in its trace, if traces are recorded.
pub fn position_of(span: &Span) -> Option<Position> {
    Position::of(&span.context())
}

/// Makes `span`, which has not been entered yet, the child of one in another process.
pub fn continue_from(span: &Span, parent: Position) {
    // It fails only when nothing is recorded.
    let _ = span.set_parent(parent.to_context());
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
