//! The metrics of NodePublishVolume calls.

use std::time::Duration;

use keyrail_runtime::{ByNamespace, Counted, Metrics, seconds_histogram};
use prometheus_client::metrics::{family::Family, histogram::Histogram};
use tokio::time::Instant;
use tracing::Instrument;

type Outcome = [(&'static str, &'static str); 1];

/// Times the calls, and counts those that wait.
pub struct MountMetrics {
    seconds: Family<Outcome, Histogram, fn() -> Histogram>,
    phases: Family<Outcome, Histogram, fn() -> Histogram>,
    waiting: ByNamespace,
}

impl MountMetrics {
    pub(crate) fn new(metrics: &Metrics, prefix: &str) -> Self {
        let histograms = || Family::new_with_constructor(seconds_histogram as fn() -> Histogram);
        Self {
            seconds: metrics.add(
                &format!("{prefix}mount_seconds"),
                "NodePublishVolume calls, by outcome",
                histograms(),
            ),
            phases: metrics.add(
                &format!("{prefix}mount_phase_seconds"),
                "The parts of those calls",
                histograms(),
            ),
            waiting: ByNamespace::new(
                metrics,
                &format!("{prefix}mounts_waiting"),
                "Calls that are held for something missing",
            ),
        }
    }

    pub(super) fn finished(&self, outcome: &'static str, elapsed: Duration) {
        self.seconds
            .get_or_create(&[("outcome", outcome)])
            .observe(elapsed.as_secs_f64());
    }

    /// Times one part of a call, also as a span of its trace.
    pub async fn phase<T>(&self, phase: &'static str, work: impl Future<Output = T>) -> T {
        let started = Instant::now();
        let done = work
            .instrument(tracing::info_span!("phase", otel.name = phase))
            .await;
        self.phases
            .get_or_create(&[("phase", phase)])
            .observe(started.elapsed().as_secs_f64());
        done
    }

    /// Counts a waiting call until the result is dropped, which also covers a call that is
    /// cancelled.
    pub(super) fn waiting(&self, namespace: &str) -> Counted {
        self.waiting.count_one(namespace)
    }
}
