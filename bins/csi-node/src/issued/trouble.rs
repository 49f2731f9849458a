//! Finds the volumes that are in trouble, for the watchdog. It reads their certificates from the files.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use keyrail_kube::event::REPEAT_AFTER;
use keyrail_node::{
    context::Context,
    kubelet::Target,
    watchdog::{self, Settings, Watchdog, Watched},
};
use keyrail_pki::Certificate;
use keyrail_runtime::{ByNamespace, Metrics, clock};
use keyrail_volume::{
    FileRole, Notice, Reason,
    options::{Format, Renewal},
};
use parking_lot::Mutex;

use super::program;
use crate::volumes::{Record, Volumes, certificate};

const SETTINGS: Settings = Settings {
    states: &[
        (Reason::ProgramOutdated, "outdated"),
        (Reason::ReloadFailed, "not_reloaded"),
        (Reason::SubPathMount, "sub_path"),
    ],
    recovery: "its files are in order again",
    // The renewal loop tells of each new cause itself.
    reworded_after: REPEAT_AFTER,
};
const POLL_INTERVAL: Duration = Duration::from_secs(3);

pub struct Examiner {
    context: Arc<Context>,
    volumes: Arc<Volumes>,
    /// Why the last attempt to keep a volume current failed.
    failures: Mutex<HashMap<Target, Notice>>,
    findings: Mutex<HashMap<Target, Finding>>,
    watchdog: Watchdog,
    first_expiry: ByNamespace,
}

#[derive(Clone)]
pub struct Finding {
    /// `None` for an adopted PKCS#12 store, which cannot be read.
    pub expires_at: Option<Timestamp>,
    pub trouble: Option<Notice>,
}

/// When a volume's certificate should be renewed, and when it expires.
struct Deadlines {
    expires_at: Timestamp,
    renew_at: Option<Timestamp>,
}

impl Examiner {
    pub fn new(context: Arc<Context>, volumes: Arc<Volumes>, metrics: &Metrics) -> Arc<Self> {
        Arc::new(Self {
            context,
            volumes,
            failures: Mutex::default(),
            findings: Mutex::default(),
            watchdog: Watchdog::new(metrics, SETTINGS),
            first_expiry: ByNamespace::new(
                metrics,
                "certificate_expiry_timestamp_seconds",
                "When a running Pod's certificate first expires, or 0",
            ),
        })
    }

    pub fn note_attempt(&self, record: &Record, failure: Option<Notice>) {
        match failure {
            Some(cause) => {
                self.failures.lock().insert(record.target.clone(), cause);
                self.watchdog.note_warning(&record.pod, &record.volume);
            }
            None => drop(self.failures.lock().remove(&record.target)),
        }
    }

    /// Why the last attempt to keep the volume current failed.
    pub fn failure(&self, target: &Target) -> Option<Notice> {
        self.failures.lock().get(target).cloned()
    }

    /// What the last poll found.
    pub fn finding(&self, target: &Target) -> Option<Finding> {
        self.findings.lock().get(target).cloned()
    }

    pub async fn run(self: Arc<Self>) {
        self.context.pods.until_loaded().await;
        loop {
            let this = self.clone();
            let found = clock::blocking(move || this.examine_all())
                .await
                .unwrap_or_default();
            self.report(&found);
            *self.findings.lock() = found;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn report(&self, found: &HashMap<Target, Finding>) {
        let records = self.volumes.records();
        let mut first_expiries = BTreeMap::new();
        for record in &records {
            let of_files = found.get(&record.target).map(|it| it.expires_at);
            let expiries = of_files
                .into_iter()
                .flat_map(|it| [it, record.held_expiry()]);
            for expiry in expiries.flatten().map(Timestamp::as_second) {
                let first = first_expiries
                    .entry(record.pod.namespace.as_str())
                    .or_insert(expiry);
                *first = expiry.min(*first);
            }
        }
        self.first_expiry.set(first_expiries);
        let watched = records.iter().filter_map(|record| {
            let trouble = found.get(&record.target).and_then(|it| it.trouble.clone());
            let pod = self.context.pods.cached(&record.pod);
            (trouble.is_some() || pod.is_some_and(|it| !it.is_finished)).then(|| Watched {
                pod: &record.pod,
                volume: &record.volume,
                trouble,
                // An attempt may have failed since the volumes were examined.
                is_failing: self.failures.lock().contains_key(&record.target),
            })
        });
        self.watchdog.report(&self.context.events, watched);
    }

    fn examine_all(&self) -> HashMap<Target, Finding> {
        let volumes = &self.volumes;
        self.failures
            .lock()
            .retain(|target, _| volumes.record(target).is_some());
        let examine = |record: Arc<Record>| Some((record.target.clone(), self.examine(&record)?));
        volumes.records().into_iter().filter_map(examine).collect()
    }

    /// `None` for a volume whose Pod has ended.
    fn examine(&self, record: &Record) -> Option<Finding> {
        let (pods, now) = (&self.context.pods, clock::now());
        let (leaf, failure, of_program) = match pods.cached(&record.pod) {
            Some(pod) if pod.is_finished => return None,
            Some(pod) => {
                let options = pod
                    .volume(&record.volume)
                    .and_then(|it| pod.options(it).ok());
                let name = options
                    .and_then(|it| it.output.file_name(Format::TlsPem, FileRole::Certificate));
                let leaf = name.and_then(|name| self.volumes.leaf(&record.target, &name));
                (
                    leaf,
                    self.failure(&record.target),
                    program::trouble(record, &pod, now),
                )
            }
            None => (None, Some(pods.omission(&record.pod)?), None),
        };
        let failure = failure.map(|cause| renewal_failed(record, &cause));
        // A PKCS#12 store cannot be read, so the record's times are used.
        let of_record = record.times.expires_at.map(|expires_at| Deadlines {
            expires_at,
            renew_at: record.times.renew_at,
        });
        let deadlines = leaf.map(|it| Deadlines::of(&it, record)).or(of_record);
        let of_files = match &deadlines {
            Some(deadlines) => deadlines.judge(failure, now),
            // Content that has no schedule stays good.
            None => failure.filter(|_| record.times.renew_at.is_some()),
        };
        // The worst comes first in the catalogue.
        let troubles = of_files.into_iter().chain(of_program);
        Some(Finding {
            expires_at: deadlines.map(|it| it.expires_at),
            trouble: troubles.min_by_key(|it| Reason::named(&it.reason)),
        })
    }
}

pub fn renewal_failed(record: &Record, cause: &Notice) -> Notice {
    let until = record
        .times
        .expires_at
        .map(|time| format!(", and expire at {time:.0}"))
        .unwrap_or_default();
    Notice::new(
        Reason::RenewalFailed,
        format_args!("the old files stay{until}: {cause}"),
    )
}

impl Deadlines {
    fn of(leaf: &Certificate, record: &Record) -> Self {
        // A source may keep returning the same old certificate, each time with a later renewal
        // time. So one that is renewed in place is due with a tenth of its lifetime left, at
        // the latest.
        let late = leaf
            .not_after()
            .checked_sub(certificate::lifetime(leaf) / 10)
            .ok()
            .filter(|_| record.renewal == Renewal::InPlace);
        let renew_at = record
            .times
            .renew_at
            .map(|planned| late.map_or(planned, |late| late.min(planned)));
        Self {
            expires_at: leaf.not_after(),
            renew_at,
        }
    }

    fn judge(&self, failure: Option<Notice>, now: Timestamp) -> Option<Notice> {
        let cause = || {
            failure
                .as_ref()
                .map_or("see the Pod's other Events, and its class", |it| {
                    &it.message
                })
        };
        let expiry = self.expires_at;
        match self.renew_at {
            None if now > expiry => Some(Notice::new(
                Reason::CertificateExpired,
                format_args!(
                    "its certificate expired at {expiry:.0}: replace it in the Secret that it is a copy of"
                ),
            )),
            Some(_) if now > expiry => Some(Notice::new(
                Reason::CertificateExpired,
                format_args!("its certificate expired at {expiry:.0}: {}", cause()),
            )),
            Some(due) if due < expiry && watchdog::is_overdue(due, expiry, now) => {
                Some(Notice::new(
                    Reason::RenewalOverdue,
                    format_args!(
                        "its certificate was due at {due:.0}, and expires at {expiry:.0}: {}",
                        cause()
                    ),
                ))
            }
            _ => failure,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_state_is_the_one_that_shows() {
        let at = |second| Timestamp::from_second(second).unwrap();
        for (renew_at, expires_at, is_failing, now, reason) in [
            (Some(40), 60, false, 50, None),
            (Some(40), 60, true, 10, Some(Reason::RenewalFailed)),
            (Some(40), 60, false, 51, Some(Reason::RenewalOverdue)),
            (Some(40), 60, true, 61, Some(Reason::CertificateExpired)),
            (Some(40), 86_400, false, 340, None),
            (Some(40), 86_400, false, 341, Some(Reason::RenewalOverdue)),
            (None, 60, false, 60, None),
            (None, 60, false, 61, Some(Reason::CertificateExpired)),
            // The Pod has put an older certificate in place of ours.
            (Some(100), 60, false, 50, None),
            (Some(100), 60, false, 61, Some(Reason::CertificateExpired)),
        ] {
            let deadlines = Deadlines {
                expires_at: at(expires_at),
                renew_at: renew_at.map(at),
            };
            let trouble = deadlines.judge(
                is_failing.then(|| Notice::new(Reason::RenewalFailed, "why")),
                at(now),
            );
            assert_eq!(
                trouble.map(|it| it.reason).as_deref(),
                reason.map(Reason::name),
                "{renew_at:?} {expires_at} at {now}"
            );
        }
    }
}
