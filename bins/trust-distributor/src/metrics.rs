//! What the Lease holder counts.

use std::collections::BTreeMap;

use keyrail_runtime::Gauges;
use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};

type Kind = [(&'static str, &'static str); 1];

pub struct Metrics {
    writes: Family<Kind, Counter>,
    stale: Family<Kind, Gauge>,
    stale_bundles: Gauges<[(&'static str, String); 2]>,
    /// The objects in that gauge, by their kind.
    stale_names: Mutex<BTreeMap<&'static str, Vec<String>>>,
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
            stale_bundles: Gauges::new(
                registry,
                "ca_bundle_not_current",
                "1 for each object whose caBundle cannot be kept current",
            ),
            stale_names: Mutex::default(),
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

    pub fn set_stale_bundles(&self, kind: &'static str, names: Vec<String>) {
        self.set_not_current(kind, names.len());
        let mut all = self.stale_names.lock();
        all.insert(kind, names);
        let series = all.iter().flat_map(|(kind, names)| {
            let labels = |name: &String| [("kind", (*kind).to_owned()), ("name", name.clone())];
            names.iter().map(move |name| (labels(name), 1))
        });
        self.stale_bundles.set_all(series.collect());
    }
}

impl Drop for Term<'_> {
    fn drop(&mut self) {
        self.0.stale.clear();
        self.0.stale_names.lock().clear();
        self.0.stale_bundles.set_all(BTreeMap::new());
    }
}
