//! The metrics of classes under Vault.

use keyrail_runtime::Metrics;
use parking_lot::Mutex;
use prometheus_client::metrics::{family::Family, gauge::Gauge};

use crate::backend::auto_tls::AutoTls;

/// A class, the reason of its fault, and its intermediate's expiry and lifetime.
type State = (String, Option<String>, i64, i64);

pub struct Gauges {
    failing: Family<[(&'static str, String); 2], Gauge>,
    expiry: Family<[(&'static str, String); 1], Gauge>,
    lifetime: Family<[(&'static str, String); 1], Gauge>,
    shown: Mutex<Vec<State>>,
}

impl Gauges {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            failing: metrics.add(
                "vault_failing",
                "Classes whose Vault is at fault, by reason",
                Family::default(),
            ),
            expiry: metrics.add(
                "intermediate_expiry_timestamp_seconds",
                "When this replica's last intermediate of each class expires, or 0 if it has none",
                Family::default(),
            ),
            lifetime: metrics.add(
                "intermediate_lifetime_seconds",
                "How long that intermediate lasts in all",
                Family::default(),
            ),
            shown: Mutex::default(),
        }
    }

    pub fn show(&self, classes: &[&AutoTls]) {
        let state = |class: &&AutoTls| {
            let (vault, upstream) = (class.settings.vaults().next()?, class.upstream());
            let last = class.last_intermediate();
            let lifetime = last.as_ref().map_or(vault.lifetime, |it| it.lifetime);
            Some((
                class.name.to_string(),
                upstream.fault.as_ref().map(|it| it.reason.clone()),
                last.map_or(0, |it| it.authority.expiry().as_second()),
                lifetime.as_secs().cast_signed(),
            ))
        };
        let (now, mut shown) = (
            Vec::from_iter(classes.iter().filter_map(state)),
            self.shown.lock(),
        );
        if now == *shown {
            return;
        }
        self.failing.clear();
        self.expiry.clear();
        self.lifetime.clear();
        for (class, reason, expiry, lifetime) in &now {
            let class = ("class", class.clone());
            if let Some(reason) = reason.clone() {
                self.failing
                    .get_or_create(&[class.clone(), ("reason", reason)])
                    .set(1);
            }
            let labels = [class];
            self.expiry.get_or_create(&labels).set(*expiry);
            self.lifetime.get_or_create(&labels).set(*lifetime);
        }
        *shown = now;
    }
}
