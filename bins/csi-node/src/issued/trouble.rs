//! Reports running Pods' certificates that have expired, are overdue, or are no longer being
//! renewed.
//!
//! A separate task reads them from the files, so that this also works when renewal itself is stuck.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use keyrail_api::summary::TROUBLE_METRIC;
use keyrail_kube::event::REPEAT_AFTER;
use keyrail_node::{context::Context, kubelet::Target};
use keyrail_pki::Certificate;
use keyrail_runtime::{Metrics, clock};
use keyrail_volume::{
    FileRole, Notice, Reason,
    options::{Format, Renewal},
};
use parking_lot::Mutex;
use prometheus_client::metrics::{family::Family, gauge::Gauge};

use super::sub_path;
use crate::{
    reload,
    volumes::{Record, Volumes, certificate},
};

/// Each Event reason, with its `state` label in the metric.
const STATES: [(Reason, &str); 5] = [
    (Reason::CertificateExpired, "expired"),
    (Reason::RenewalOverdue, "overdue"),
    (Reason::RenewalFailed, "failing"),
    (Reason::ReloadFailed, "not_reloaded"),
    (Reason::SubPathMount, "sub_path"),
];

const POLL_INTERVAL: Duration = Duration::from_secs(3);
const LONGEST_GRACE: SignedDuration = SignedDuration::from_mins(5);

pub struct Watchdog {
    context: Arc<Context>,
    volumes: Arc<Volumes>,
    /// Why the last attempt to keep a volume current failed.
    failures: Mutex<HashMap<Target, Notice>>,
    findings: Mutex<HashMap<Target, Finding>>,
    /// The volumes whose Pods may have an Event of trouble that no later Event has ended.
    troubled: Mutex<HashSet<Target>>,
    counts: Family<[(&'static str, &'static str); 1], Gauge>,
    first_expiry: Gauge,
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

impl Watchdog {
    pub fn new(context: Arc<Context>, volumes: Arc<Volumes>, metrics: &Metrics) -> Arc<Self> {
        let (counts, first_expiry) = (Family::default(), Gauge::default());
        Arc::new(Self {
            context,
            volumes,
            failures: Mutex::default(),
            findings: Mutex::default(),
            troubled: Mutex::default(),
            counts: metrics.add(
                TROUBLE_METRIC,
                "Running Pods' certificates that need attention, by state",
                counts,
            ),
            first_expiry: metrics.add(
                "certificate_expiry_timestamp_seconds",
                "When a running Pod's certificate first expires, or 0",
                first_expiry,
            ),
        })
    }

    pub fn note_attempt(&self, target: &Target, failure: Option<Notice>) {
        if failure.is_some() {
            self.troubled.lock().insert(target.clone());
        }
        match failure {
            Some(cause) => self.failures.lock().insert(target.clone(), cause),
            None => self.failures.lock().remove(target),
        };
    }

    /// What the last poll found.
    pub fn finding(&self, target: &Target) -> Option<Finding> {
        self.findings.lock().get(target).cloned()
    }

    pub async fn run(self: Arc<Self>) {
        self.context.pods.until_loaded().await;
        loop {
            let watchdog = self.clone();
            let found = clock::blocking(move || watchdog.examine_all())
                .await
                .unwrap_or_default();
            let events = &self.context.events;
            let troubles = || {
                found
                    .iter()
                    .filter_map(|(record, finding)| Some((record, finding.trouble.as_ref()?)))
            };
            for (record, trouble) in troubles() {
                events.warn_of_lasting(REPEAT_AFTER, &record.pod, &record.volume, trouble);
            }
            for record in self.take_recovered(&found) {
                let notice = Notice::new(Reason::VolumeRecovered, "its files are in order again");
                events.inform_of_recovery(&record.pod, &record.volume, &notice);
            }
            for (reason, state) in STATES {
                let count = troubles().filter(|(_, trouble)| trouble.is(reason)).count();
                self.counts
                    .get_or_create(&[("state", state)])
                    .set(count.try_into().unwrap_or(i64::MAX));
            }
            self.first_expiry.set(
                found
                    .iter()
                    .filter_map(|(_, it)| Some(it.expires_at?.as_second()))
                    .min()
                    .unwrap_or(0),
            );
            *self.findings.lock() = found
                .into_iter()
                .map(|(record, it)| (record.target.clone(), it))
                .collect();
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// The volumes that were in trouble, and no longer are. Those who can read only Events would
    /// otherwise take an old warning for the present state.
    fn take_recovered(&self, found: &[(Arc<Record>, Finding)]) -> Vec<Arc<Record>> {
        // An attempt may have failed since the volumes were examined.
        let mut current: HashSet<_> = self.failures.lock().keys().cloned().collect();
        let in_trouble = found.iter().filter(|(_, it)| it.trouble.is_some());
        current.extend(in_trouble.map(|(record, _)| record.target.clone()));
        let before = std::mem::replace(&mut *self.troubled.lock(), current.clone());
        let is_running = |record: &Arc<Record>| {
            let pod = self.context.pods.cached(&record.pod);
            pod.is_some_and(|pod| !pod.is_finished)
        };
        before
            .difference(&current)
            .filter_map(|target| self.volumes.record(target))
            .filter(is_running)
            .collect()
    }

    fn examine_all(&self) -> Vec<(Arc<Record>, Finding)> {
        let volumes = &self.volumes;
        self.failures
            .lock()
            .retain(|target, _| volumes.record(target).is_some());
        volumes
            .records()
            .into_iter()
            .filter_map(|record| self.examine(&record).map(|it| (record, it)))
            .collect()
    }

    /// `None` for a volume without a certificate, or whose Pod has ended.
    fn examine(&self, record: &Record) -> Option<Finding> {
        let (leaf, failure) = match self.context.pods.cached(&record.pod) {
            Some(pod) if pod.is_finished => return None,
            Some(pod) => {
                let output = pod
                    .volume(&record.volume)
                    .and_then(|it| pod.options(it).ok())
                    .map(|it| it.output);
                let name = output
                    .and_then(|output| output.file_name(Format::TlsPem, FileRole::Certificate));
                let leaf = name.and_then(|name| self.volumes.leaf(&record.target, &name));
                let failure = self.failures.lock().get(&record.target).cloned();
                let now = clock::now();
                let unread = || {
                    sub_path::trouble(record, &pod, now)
                        .or_else(|| reload::trouble(record, &pod, now))
                };
                (leaf, failure.or_else(unread))
            }
            None => (
                None,
                Some(renewal_failed(
                    record,
                    &self.context.pods.omission(&record.pod)?,
                )),
            ),
        };
        let deadlines = match leaf {
            Some(leaf) => Deadlines::of(&leaf, record),
            None if record.times.expires_at.is_none() => {
                return record.times.renew_at.map(|_| Finding {
                    expires_at: None,
                    trouble: failure,
                });
            }
            // The file cannot be read, as with a PKCS#12 store, so the record's times are used.
            None => Deadlines {
                expires_at: record.times.expires_at?,
                renew_at: record.times.renew_at,
            },
        };
        Some(Finding {
            expires_at: Some(deadlines.expires_at),
            trouble: deadlines.judge(failure, clock::now()),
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
        let is_overdue = self.renew_at.is_some_and(|due| {
            now.duration_since(due) > (self.expires_at.duration_since(due) / 2).min(LONGEST_GRACE)
        });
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
            Some(due) if is_overdue && due < expiry => Some(Notice::new(
                Reason::RenewalOverdue,
                format_args!(
                    "its certificate was due at {due:.0}, and expires at {expiry:.0}: {}",
                    cause()
                ),
            )),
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
