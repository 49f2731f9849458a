//! What the Lease holder counts.

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};

type Kind = [(&'static str, &'static str); 1];

pub struct Metrics {
    writes: Family<Kind, Counter>,
    stale: Family<Kind, Gauge>,
}

/// Takes the gauges away when it is dropped, since they then say nothing of the present.
pub struct Term<'a>(&'a Metrics);

impl Metrics {
    pub fn new(registry: &keyrail_runtime::Metrics) -> Self {
        Self {
            writes: registry.add(
                "trust_writes",
                "Writes of trust, by the object's kind",
                Family::default(),
            ),
            stale: registry.add(
                "trust_not_current",
                "Objects whose trust cannot be kept current, by kind",
                Family::default(),
            ),
        }
    }

    pub fn term(&self) -> Term<'_> {
        Term(self)
    }

    pub fn count_write(&self, kind: &'static str) {
        self.writes.get_or_create(&[("kind", kind)]).inc();
    }

    pub fn set_not_current(&self, kind: &'static str, count: usize) {
        let count = count.try_into().unwrap_or(i64::MAX);
        self.stale.get_or_create(&[("kind", kind)]).set(count);
    }
}

impl Drop for Term<'_> {
    fn drop(&mut self) {
        self.0.stale.clear();
    }
}
