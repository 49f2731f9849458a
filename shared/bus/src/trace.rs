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
    /// Runs `work` in `span`, whose field `trace` it fills, and makes that the trace of every question that it asks.
    pub fn follow<F: Future>(span: Span, work: F) -> impl Future<Output = F::Output> {
        Self::follow_from(None, span, work)
    }

    pub(crate) fn follow_from<F: Future>(
        header: Option<&str>,
        span: Span,
        work: F,
    ) -> impl Future<Output = F::Output> + use<F> {
        let parent = header
            .and_then(parse)
            .inspect(|parent| traces::continue_from(&span, *parent));
        let trace = Self(
            parent
                .or_else(|| traces::position_of(&span))
                .map_or_else(|| fastrand::u128(1..), |it| it.trace),
        );
        span.record("trace", tracing::field::display(trace));
        CURRENT.scope(trace, work).instrument(span)
    }

    /// Keeps `work`, which is to be a task of its own, in the current trace.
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
        let Position {
            trace,
            span,
            is_sampled,
        } = traces::position_of(&Span::current()).unwrap_or_else(unrecorded);
        format!("00-{trace:032x}-{span:016x}-{:02x}", u8::from(is_sampled))
    }
}

fn parse(header: &str) -> Option<Position> {
    let mut parts = header
        .split('-')
        .skip(1)
        .map(|part| u128::from_str_radix(part, 16).ok());
    Some(Position {
        trace: parts.next()??,
        span: parts.next()??.try_into().ok()?,
        is_sampled: parts.next()?? & 1 == 1,
    })
}

impl fmt::Display for TraceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[tokio::test]
    async fn a_question_carries_the_trace_of_the_one_that_led_to_it() {
        let asked = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
        let passed_on =
            TraceId::follow_from(Some(asked), Span::none(), async { TraceId::header() }).await;
        assert_eq!(
            parse(&passed_on).unwrap().trace,
            0x0af7651916cd43dd8448eb211c80319c
        );
        assert_eq!(["", "00-x-y-z", "00-1"].map(parse), [None; 3]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn a_header_is_read_as_written(trace: u128, span: u64, flags: u8, noise in "[-0-9a-gé]{0,70}") {
            let header = format!("00-{trace:032x}-{span:016x}-{flags:02x}");
            prop_assert_eq!(parse(&header), Some(Position { trace, span, is_sampled: flags % 2 == 1 }));
            prop_assert!(parse(&noise).is_none() || noise.matches('-').count() >= 3);
        }
    }
}
