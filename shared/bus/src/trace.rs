use std::fmt;

tokio::task_local! {
    static CURRENT: TraceId;
}

/// Follows one piece of work through the logs of every binary. It travels as W3C trace context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceId(u128);

impl TraceId {
    pub fn random() -> Self {
        Self(fastrand::u128(1..))
    }

    /// Makes this the trace of every question that `work` asks.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    pub fn current() -> Self {
        CURRENT.try_with(|trace| *trace).unwrap_or_else(|_| Self::random())
    }

    pub(crate) fn to_header(self) -> String {
        format!("00-{self}-{:016x}-01", fastrand::u64(1..))
    }

    pub(crate) fn from_header(header: &str) -> Option<Self> {
        u128::from_str_radix(header.split('-').nth(1)?, 16).ok().map(Self)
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
    async fn the_trace_in_scope_survives_a_header() {
        let trace = TraceId::random();
        assert_eq!(TraceId::from_header(&trace.scope(async { TraceId::current().to_header() }).await), Some(trace));
    }
}
