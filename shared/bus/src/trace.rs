use std::fmt;

use keyrail_runtime::traces::{self, Position};
use tracing::{Instrument, Span};

tokio::task_local! {
    static CURRENT: TraceId;
}

/// Follows one piece of work through the logs of every binary. It travels as W3C trace context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceId(u128);

impl TraceId {
    /// Runs `work` in `span`, and fills the span's field `trace`. Every question that `work` asks
    /// carries that trace.
    pub fn follow<F: Future>(span: Span, work: F) -> impl Future<Output = F::Output> {
        Self::follow_from(None, span, work)
    }

    pub(crate) fn follow_from<F: Future>(
        header: Option<&str>,
        span: Span,
        work: F,
    ) -> impl Future<Output = F::Output> + use<F> {
        let parent = header
            .and_then(Position::from_header)
            .inspect(|parent| traces::continue_from(&span, *parent));
        let trace = Self(
            parent
                .or_else(|| traces::position_of(&span))
                .map_or_else(|| fastrand::u128(1..), |it| it.trace),
        );
        span.record("trace", tracing::field::display(trace));
        CURRENT.scope(trace, work).instrument(span)
    }

    /// The trace of the work that is running.
    pub fn current() -> Option<Self> {
        CURRENT.try_with(|trace| *trace).ok()
    }

    /// Wraps `work` so that it stays in the current trace when it is spawned as a task.
    pub fn carry<F: Future>(work: F) -> impl Future<Output = F::Output> {
        CURRENT
            .scope(
                CURRENT
                    .try_with(|trace| *trace)
                    .unwrap_or_else(|_| Self(fastrand::u128(1..))),
                work,
            )
            .in_current_span()
    }

    pub(crate) fn header() -> String {
        let unrecorded = || Position {
            trace: CURRENT
                .try_with(|trace| trace.0)
                .unwrap_or_else(|_| fastrand::u128(1..)),
            span: fastrand::u64(1..),
            is_sampled: false,
        };
        traces::position_of(&Span::current())
            .unwrap_or_else(unrecorded)
            .to_header()
    }
}

impl fmt::Display for TraceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_question_carries_the_trace_of_the_one_that_led_to_it() {
        let asked = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
        let passed_on =
            TraceId::follow_from(Some(asked), Span::none(), async { TraceId::header() }).await;
        assert!(
            passed_on.starts_with("00-0af7651916cd43dd8448eb211c80319c-"),
            "{passed_on}"
        );
    }

    #[tokio::test]
    async fn a_header_that_cannot_be_read_starts_a_new_trace() {
        for asked in ["", "00-x-y-z", "00-1"] {
            let passed_on =
                TraceId::follow_from(Some(asked), Span::none(), async { TraceId::header() }).await;
            assert!(Position::from_header(&passed_on).is_some(), "{passed_on}");
        }
    }
}
