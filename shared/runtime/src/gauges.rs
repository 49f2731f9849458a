//! Gauges whose series come and go.

use std::{collections::BTreeMap, fmt::Debug, hash::Hash, sync::Arc};

use parking_lot::Mutex;
use prometheus_client::{
    encoding::EncodeLabelSet,
    metrics::{family::Family, gauge::Gauge},
};

use crate::Metrics;

/// A gauge with one series for each set of `Labels` that it was last given.
#[derive(Clone)]
pub struct Gauges<Labels> {
    family: Family<Labels, Gauge>,
    values: Arc<Mutex<BTreeMap<Labels, i64>>>,
}

impl<Labels> Gauges<Labels>
where
    Labels: EncodeLabelSet + Clone + Debug + Ord + Hash + Send + Sync + 'static,
{
    /// Registers it with no series.
    pub fn new(metrics: &Metrics, name: &str, help: &str) -> Self {
        Self {
            family: metrics.add(name, help, Family::default()),
            values: Arc::default(),
        }
    }

    /// Changes the series one by one, so that no scrape finds them all gone.
    pub fn set_all(&self, new: BTreeMap<Labels, i64>) {
        let mut values = self.values.lock();
        for gone in values.keys().filter(|it| !new.contains_key(it)) {
            self.family.remove(gone);
        }
        for (labels, value) in &new {
            self.family.get_or_create(labels).set(*value);
        }
        *values = new;
    }
}

/// A gauge of trouble by namespace, so that its alert can be routed to the team that owns it.
///
/// One series has an empty namespace and stays at 0, so that a query has an answer while all is well.
#[derive(Clone)]
pub struct ByNamespace(Gauges<[(&'static str, String); 1]>);

impl ByNamespace {
    /// Registers it with only the series at 0.
    pub fn new(metrics: &Metrics, name: &str, help: &str) -> Self {
        let this = Self(Gauges::new(metrics, name, help));
        this.count([]);
        this
    }

    /// Gives each namespace its value.
    pub fn set(&self, values: BTreeMap<&str, i64>) {
        let all = values.into_iter().chain([("", 0)]);
        self.0
            .set_all(all.map(|(it, value)| (labels(it), value)).collect());
    }

    /// Gives each namespace the number of times that it occurs.
    pub fn count<'a>(&self, namespaces: impl IntoIterator<Item = &'a str>) {
        let mut counts = BTreeMap::new();
        for namespace in namespaces {
            *counts.entry(namespace).or_default() += 1;
        }
        self.set(counts);
    }

    /// Adds 1 for `namespace` until the result is dropped.
    pub fn count_one(&self, namespace: &str) -> Counted {
        self.add(namespace, 1);
        Counted(self.clone(), namespace.to_owned())
    }

    /// Clears it when the result is dropped, as when its Lease is lost: only the holder may report.
    pub fn cleared_on_drop(&self) -> impl Drop + use<> {
        struct Guard(ByNamespace);
        impl Drop for Guard {
            fn drop(&mut self) {
                self.0.count([]);
            }
        }
        Guard(self.clone())
    }

    fn add(&self, namespace: &str, change: i64) {
        let (mut values, labels) = (self.0.values.lock(), labels(namespace));
        match values.remove(&labels).unwrap_or_default() + change {
            0 => drop(self.0.family.remove(&labels)),
            value => {
                self.0.family.get_or_create(&labels).set(value);
                values.insert(labels, value);
            }
        }
    }
}

/// See [`ByNamespace::count_one`].
pub struct Counted(ByNamespace, String);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.add(&self.1, -1);
    }
}

fn labels(namespace: &str) -> [(&'static str, String); 1] {
    [("namespace", namespace.to_owned())]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_has_a_series_only_while_it_has_trouble() {
        let metrics = Metrics::default();
        let series = || {
            let page = metrics.encode().unwrap();
            let own = page
                .lines()
                .filter_map(|it| it.strip_prefix("keyrail_late"));
            let mut own = Vec::from_iter(own.map(|it| it.replace("namespace=", "")));
            own.sort();
            own.join(",")
        };
        let late = ByNamespace::new(&metrics, "late", "");
        late.count(["a", "b", "a"]);
        assert_eq!(series(), r#"{""} 0,{"a"} 2,{"b"} 1"#);
        drop(late.cleared_on_drop());
        let (first, second) = (late.count_one("c"), late.count_one("c"));
        drop(first);
        assert_eq!(series(), r#"{""} 0,{"c"} 1"#);
        drop(second);
        assert_eq!(series(), r#"{""} 0"#);
    }
}
