//! Objects that a cache leaves out, and how they are reported.

use std::{sync::OnceLock, time::Duration};

use k8s_openapi::api::core::v1::ObjectReference;
use keyrail_fair::RateLimit;
use keyrail_runtime::Metrics;
use keyrail_volume::Reason;
use prometheus_client::metrics::{counter::Counter, family::Family};

use crate::{
    Identity, Unreadable,
    event::{Event, Recorder},
};

/// The rate limit on reports, so that a namespace's bad objects cannot flood the log or the API
/// server.
const TELL_EVERY: Duration = Duration::from_secs(10);
const TELL_AT_ONCE: u32 = 20;

/// Why a cache may lack an object that exists. It completes "Pod ns/web is left out, because …".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Omission {
    /// The object cannot be parsed.
    #[error(transparent)]
    Unreadable(#[from] Unreadable),
    /// Its namespace has used up its quota, which is given in MiB.
    #[error(
        "its namespace has over {0} MiB of objects of this kind: delete some, or make them smaller"
    )]
    OverBudget(usize),
}

impl Omission {
    /// The reason of an Event.
    pub fn reason(self) -> Reason {
        match self {
            Self::Unreadable(_) => Reason::UnreadableObject,
            Self::OverBudget(_) => Reason::OverBudget,
        }
    }
}

struct Outlets {
    recorder: Recorder,
    counts: Family<[(&'static str, String); 3], Counter>,
    told: RateLimit,
}

/// Global, like the logger, so that every cache reports without being handed anything.
static OUTLETS: OnceLock<Outlets> = OnceLock::new();

/// From now on, each object that a cache leaves out is also counted, and gets an Event.
pub fn report_omissions(metrics: &Metrics, recorder: Recorder) {
    OUTLETS.get_or_init(|| Outlets {
        recorder,
        counts: metrics.add(
            "objects_left_out",
            "Objects that are unreadable or over budget",
            Family::default(),
        ),
        told: RateLimit::new(TELL_EVERY, TELL_AT_ONCE),
    });
}

pub(crate) fn report(object: &Identity, omission: Omission) {
    let (about, reason) = (object.reference(), omission.reason().name());
    if let Some(outlets) = OUTLETS.get() {
        let ObjectReference {
            kind, namespace, ..
        } = about.clone();
        let (kind, namespace) = (kind.unwrap_or_default(), namespace.unwrap_or_default());
        let may_tell = outlets
            .told
            .try_take(&format!("{namespace} {kind} {reason}"), 1);
        outlets
            .counts
            .get_or_create(&[
                ("kind", kind),
                ("namespace", namespace),
                ("reason", reason.to_owned()),
            ])
            .inc();
        if !may_tell {
            return;
        }
        let message = format!(
            "{} leaves {object} out, because {omission}",
            outlets.recorder.component()
        );
        let event = Event::warning(about, reason, message).shared(0);
        outlets.recorder.record(event);
    }
    tracing::warn!(reason, "{object} is left out, because {omission}");
}
