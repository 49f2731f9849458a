//! Reports running Pods' certificates that are in trouble, in Events and a metric, and says when
//! they are in order again. Each binary feeds it from a task of its own, so that it also works when
//! a renewal is stuck.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use keyrail_api::summary::TROUBLE_METRIC;
use keyrail_runtime::{Gauges, Metrics};
use keyrail_volume::{Notice, ObjectName, PodId, Reason};
use parking_lot::Mutex;

use crate::events::Events;

const LONGEST_GRACE: SignedDuration = SignedDuration::from_mins(5);
const SOON: SignedDuration = SignedDuration::from_mins(10);
/// Each Event reason that any volume can have, with its `state` label in the metric.
const STATES: [(Reason, &str); 3] = [
    (Reason::CertificateExpired, "expired"),
    (Reason::RenewalOverdue, "overdue"),
    (Reason::RenewalFailed, "failing"),
];

/// What differs between the binaries.
pub struct Settings {
    /// Further Event reasons, with their `state` labels.
    pub states: &'static [(Reason, &'static str)],
    /// The message of the Event that ends a trouble.
    pub recovery: &'static str,
    /// New words for the same reason are news only after this time.
    pub reworded_after: Duration,
}

/// One volume of a running Pod.
pub struct Watched<'a> {
    /// The Pod.
    pub pod: &'a PodId,
    /// The volume's name in the Pod's spec.
    pub volume: &'a ObjectName,
    /// What the Pod's owner should hear of, if anything.
    pub trouble: Option<Notice>,
    /// A warning that was given to [`Watchdog::note_warning`] still holds.
    pub is_failing: bool,
}

/// The watchdog of one binary.
pub struct Watchdog {
    settings: Settings,
    counts: Gauges<[(&'static str, String); 2]>,
    /// The volumes whose Pods may have an Event of trouble that no later Event has ended.
    troubled: Mutex<HashSet<(PodId, ObjectName)>>,
}

impl Watchdog {
    /// Adds its metric to `metrics`.
    pub fn new(metrics: &Metrics, settings: Settings) -> Self {
        let help = "Running Pods' certificates that need attention, by state and namespace";
        Self {
            settings,
            counts: Gauges::new(metrics, TROUBLE_METRIC, help),
            troubled: Mutex::default(),
        }
    }

    /// Notes a warning that was written between two reports, so that its end is told too.
    pub fn note_warning(&self, pod: &PodId, volume: &ObjectName) {
        self.troubled.lock().insert((pod.clone(), volume.clone()));
    }

    /// Takes all volumes of running Pods, as they are now.
    pub fn report<'a>(&self, events: &Events, volumes: impl IntoIterator<Item = Watched<'a>>) {
        let settings = &self.settings;
        let before = std::mem::take(&mut *self.troubled.lock());
        let states = || STATES.iter().chain(settings.states);
        let series = |state: &str, namespace: &str| {
            [("state", state), ("namespace", namespace)].map(|(key, it)| (key, it.to_owned()))
        };
        // So that a query has an answer while all is well.
        let mut counts = BTreeMap::from_iter(states().map(|(_, state)| (series(state, ""), 0)));
        for Watched {
            pod,
            volume,
            trouble,
            is_failing,
        } in volumes
        {
            if trouble.is_some() || is_failing {
                self.note_warning(pod, volume);
            } else if !before.is_empty() && before.contains(&(pod.clone(), volume.clone())) {
                // Those who can read only Events would take an old warning for the present state.
                let notice = Notice::new(Reason::VolumeRecovered, settings.recovery);
                events.inform_of_recovery(pod, volume, &notice);
            }
            if let Some(trouble) = trouble {
                events.warn_of_lasting(settings.reworded_after, pod, volume, &trouble);
                for (_, state) in states().filter(|(reason, _)| trouble.is(*reason)) {
                    *counts
                        .entry(series(state, pod.namespace.as_str()))
                        .or_default() += 1;
                }
            }
        }
        self.counts.set_all(counts);
    }
}

/// Whether a certificate is past its renewal by half of the time that it then had left, or by five
/// minutes.
pub fn is_overdue(due: Timestamp, expiry: Timestamp, now: Timestamp) -> bool {
    now.duration_since(due) > (expiry.duration_since(due) / 2).min(LONGEST_GRACE)
}

/// Whether so little time is left that even an outage of seconds is worth an Event, if it holds up
/// a renewal. In a large cluster, some renewal falls into every restart of NATS.
pub fn expires_soon(expiry: Timestamp, now: Timestamp) -> bool {
    expiry.duration_since(now) < SOON
}
