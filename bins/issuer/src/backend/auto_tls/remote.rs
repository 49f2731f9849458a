//! The bundles that a class follows at other clusters. The Lease holder fetches each into a Secret,
//! from which every replica reads it.

mod endpoint;
mod fetched;

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;
use keyrail_pki::Certificate;
use keyrail_volume::{Notice, Reason};

pub use self::{
    endpoint::Endpoint,
    fetched::{Failure, Fetched},
};
use super::{class::AutoTls, trust::first_few};
use crate::backend::stored_files::left_out;

/// A class's bundles of one kind, at one moment.
#[derive(Default)]
pub struct Followed<'a> {
    pub all: Vec<(&'a Endpoint, Arc<Fetched>)>,
    /// The resource version of each Secret that exists, and for the others one at which they did not.
    pub versions: BTreeMap<String, u64>,
    pub absent: BTreeMap<String, u64>,
}

impl AutoTls {
    /// What is stored of an endpoint. That is nothing before its first fetch.
    pub fn fetched(&self, endpoint: &Endpoint) -> Result<Option<Arc<Fetched>>, Notice> {
        self.caches.fetched.peek(&endpoint.store())
    }

    /// Those of federated domains, or else those of further roots.
    pub(super) fn followed(&self, of_domains: bool) -> Result<Followed<'_>, Notice> {
        let endpoints = self
            .endpoints
            .iter()
            .filter(|it| it.domain.is_some() == of_domains);
        // All are looked at before any can fail, so that all of their watches stay open.
        let found = Vec::from_iter(endpoints.map(|it| (it, self.fetched(it))));
        let mut followed = Followed::default();
        for (endpoint, fetched) in found {
            let store = endpoint.store();
            match fetched? {
                Some(fetched) => {
                    followed.versions.insert(store.to_string(), fetched.version);
                    followed.all.push((endpoint, fetched));
                }
                None => {
                    _ = followed
                        .absent
                        .insert(store.to_string(), self.caches.fetched.version(&store))
                }
            }
        }
        Ok(followed)
    }

    /// A partner may publish our CAs among its own. One that we have withdrawn must not return so.
    pub fn without_withdrawn(&self, fetched: &[Certificate], now: Timestamp) -> Vec<Certificate> {
        let (history, policy) = (&self.settings.history, &self.settings.rotation_policy);
        let mut withdrawn = HashSet::<_>::from_iter(history.current.iter().chain(&history.retired));
        let cas = self.cas().ok();
        if let Some(cas) = &cas {
            for (ca, window) in cas
                .fingerprints
                .iter()
                .zip(cas.windows.iter().chain(&cas.root_windows))
            {
                match policy.is_trusted(window, now) {
                    true => withdrawn.remove(ca),
                    false => withdrawn.insert(ca),
                };
            }
        }
        let kept = fetched
            .iter()
            .filter(|it| !withdrawn.contains(&it.fingerprint()));
        kept.cloned().collect()
    }

    /// Notes why an endpoint's Secret cannot be written, or that it can. Returns whether that is news.
    pub fn note_store_fault(&self, endpoint: &Endpoint, fault: Option<String>) -> bool {
        let mut faults = self.caches.store_faults.lock();
        let before = match fault.clone() {
            Some(fault) => faults.insert(endpoint.secret.clone(), fault),
            None => faults.remove(&endpoint.secret),
        };
        before != fault
    }

    /// Why each bundle that is out of date is so.
    pub fn stale_bundles(&self) -> Vec<String> {
        let fault = |endpoint: &Endpoint| {
            if let Some(fault) = self.caches.store_faults.lock().get(&endpoint.secret) {
                return Some(format!(
                    "what {endpoint} gives cannot be stored in {}: {fault}",
                    endpoint.store()
                ));
            }
            let fetched = self.fetched(endpoint).ok()??;
            let Failure { since, cause } = fetched.failure.as_ref()?;
            let holds = match fetched.parsed {
                Some(_) => "so the last good bundle is in use",
                None => "so none of its CAs is trusted",
            };
            Some(format!(
                "{endpoint} has failed since {since:.0}, {holds}: {cause}"
            ))
        };
        self.endpoints.iter().filter_map(fault).collect()
    }

    /// The class's condition `BundlesCurrent`, if it names an endpoint.
    pub fn bundles_health(&self) -> Option<Result<Notice, Notice>> {
        let stale = first_few(self.stale_bundles().into_iter());
        if !stale.is_empty() {
            return Some(Err(Notice::new(Reason::BundleStale, stale.join("; "))));
        }
        let mut skipped = Vec::new();
        for endpoint in &self.endpoints {
            let Ok(Some(fetched)) = self.fetched(endpoint) else {
                let cause = format_args!("{endpoint} has not been fetched yet");
                return Some(Err(Notice::new(Reason::Starting, cause)));
            };
            let what = fetched.parsed.as_ref().and_then(|it| left_out(&it.skipped));
            skipped.extend(what.map(|what| format!("{endpoint} {what}")));
        }
        (!self.endpoints.is_empty()).then(|| {
            Ok(match skipped.is_empty() {
                true => Notice::new(Reason::Fetched, "each bundle is current"),
                false => Notice::new(
                    Reason::BundleSkipped,
                    first_few(skipped.into_iter()).join("; "),
                ),
            })
        })
    }

    /// The CAs in an endpoint's `serverCa`, if it has that field.
    pub fn server_cas_of(&self, endpoint: &Endpoint) -> Option<Result<Vec<Certificate>, Notice>> {
        let source = endpoint.server_ca.as_ref()?;
        Some(self.cas_in(source).and_then(|found| {
            found.map_err(|cause| {
                Notice::new(
                    Reason::WaitingForTrustRoot,
                    format_args!("its serverCa is {source}, and {cause}"),
                )
            })
        }))
    }
}
