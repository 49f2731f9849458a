//! The gate's Prometheus metrics.

use std::{collections::BTreeMap, time::Duration};

use keyrail_runtime::{ByNamespace, Gauges, Metrics, seconds_histogram};
use prometheus_client::metrics::{
    counter::Counter, family::Family, gauge::Gauge, histogram::Histogram,
};

use crate::{subject::ObjectId, verdict::Verdict};

/// Users choose the names, so the number of series needs a bound.
const MAX_SERIES: usize = 1000;

type Outcome = [(&'static str, &'static str); 1];
type Series = [(&'static str, String); 6];
/// How many objects wait for each dependency.
pub type MissingCounts = BTreeMap<Series, i64>;

pub struct GateMetrics {
    admissions: Family<Outcome, Histogram, fn() -> Histogram>,
    pub unauthenticated: Counter,
    pub unreachable: Gauge,
    held: ByNamespace,
    missing: Gauges<Series>,
    with_names: bool,
}

impl GateMetrics {
    pub fn new(metrics: &Metrics, with_names: bool) -> Self {
        let admissions = Family::new_with_constructor(seconds_histogram as fn() -> Histogram);
        Self {
            admissions: metrics.add(
                "gate_admission_seconds",
                "Calls from the API server",
                admissions,
            ),
            unauthenticated: metrics.add(
                "gate_strangers",
                "Calls that were not the API server's",
                Counter::default(),
            ),
            unreachable: metrics.add(
                "gate_unreachable",
                "1 while the API server cannot call the gate",
                Gauge::default(),
            ),
            held: ByNamespace::new(
                metrics,
                "gate_pods_held",
                "Pods that have the scheduling gate",
            ),
            missing: Gauges::new(metrics, "gate_missing", "Needs that are not met"),
            with_names,
        }
    }

    pub fn observe_admission(&self, outcome: &'static str, took: Duration) {
        self.admissions
            .get_or_create(&[("outcome", outcome)])
            .observe(took.as_secs_f64());
    }

    /// Counts what `who` lacks. Pods are counted under their owner.
    pub fn count_missing(&self, missing: &mut MissingCounts, who: &ObjectId, verdict: &Verdict) {
        // The encoder does not escape, and a need may have any text for its name.
        let plain = |text: &str| {
            text.chars()
                .take(253)
                .filter(|c| c.is_ascii_alphanumeric() || "-_./".contains(*c))
                .collect()
        };
        let named = |text: &str| {
            if self.with_names {
                plain(text)
            } else {
                String::new()
            }
        };
        for finding in &verdict.0 {
            let mut keys: Vec<_> = finding
                .needs
                .iter()
                .map(|need| named(need.key.as_deref().unwrap_or_default()))
                .collect();
            keys.sort();
            keys.dedup();
            for key in keys {
                let series = [
                    ("namespace", plain(&finding.namespace)),
                    ("kind", finding.kind.to_string()),
                    (
                        "state",
                        if finding.unmet.is_certain() {
                            "missing"
                        } else {
                            "unknown"
                        }
                        .to_owned(),
                    ),
                    ("name", named(&finding.name)),
                    ("key", key),
                    ("needed_by", named(&format!("{}/{}", who.kind, who.name))),
                ];
                if missing.len() < MAX_SERIES || missing.contains_key(&series) {
                    *missing.entry(series).or_default() += 1;
                }
            }
        }
    }

    /// `held` has the namespace of each Pod that is held.
    pub fn set_gauges<'a>(&self, held: impl IntoIterator<Item = &'a str>, missing: MissingCounts) {
        self.held.count(held);
        self.missing.set_all(missing);
    }
}

#[cfg(test)]
mod tests {
    use keyrail_api::gate::{Kind, Need};
    use serde_json::json;

    use super::*;
    use crate::{
        subject::Subject,
        verdict::{Unmet, judge},
    };

    #[test]
    fn names_are_shown_only_when_asked_for() {
        let who = Subject::new("v1", "Pod", "ns", json!({"metadata": {"name": "web"}})).id;
        let needs = Need::new(Kind::Secret, "log\"in", "me").with_keys(&["user".to_owned()]);
        for (with_names, values) in [
            (false, "ns,Secret,missing,,,"),
            (true, "ns,Secret,missing,login,user,Pod/web"),
        ] {
            let mut missing = MissingCounts::new();
            let verdict = judge("ns", &needs, &[], |_| Err(Unmet::Absent));
            GateMetrics::new(&Metrics::default(), with_names).count_missing(
                &mut missing,
                &who,
                &verdict,
            );
            assert_eq!(
                Vec::from_iter(
                    missing
                        .into_keys()
                        .map(|it| it.map(|(_, value)| value).join(","))
                ),
                [values]
            );
        }
    }
}
