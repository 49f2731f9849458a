//! Puts each volume's restart time on its Pod, and what its programs hold.
//!
//! The time is in the volume's record before the mount succeeds, so no crash can lose it, and no
//! mount waits for the API server. The write also wakes a kubelet that has paused the Pod's sync.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use keyrail_api::pod::{HOLDS_ANNOTATION, Holds, MOUNTED_ANNOTATION, PodFacts, RESTART_ANNOTATION};
use keyrail_kube::{Seen, annotate, or_next_second, run_fair_work_queue};
use keyrail_node::{burst::Burst, context::Context};
use keyrail_volume::{PodId, options::Renewal};
use kube::Api;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::volumes::{Record, Volumes};

const QUIET: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Patch {
    pod: PodId,
    has_annotations: bool,
    annotations: BTreeMap<String, String>,
}

impl fmt::Display for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "annotate Pod {}", self.pod)
    }
}

/// What to say of a Pod's programs, given the records of its volumes.
pub type HoldsOf<'a> = &'a (dyn Fn(&PodFacts, &[Arc<Record>]) -> Option<Holds> + Sync);

pub async fn reconcile(
    Context { client, pods, .. }: &Context,
    volumes: &Volumes,
    holds_of: Option<HoldsOf<'_>>,
) {
    let mounts = Mutex::new(Burst::new(QUIET, LONGEST_DELAY));
    let due = || {
        // A patch costs more than a mount, so patches wait for a burst of mounts to end. Not so for
        // a mount that had to wait, whose kubelet may have paused the Pod's sync, or a deadline.
        let is_busy = mounts.lock().lasts_until(Instant::now()).is_some();
        let is_urgent = |it: &Arc<Record>| {
            it.waited_until.is_some() || it.swap.is_some() || it.holding.deadline.is_some()
        };
        let mut records = volumes.records();
        records.sort_by(|one, other| one.pod.uid.cmp(&other.pod.uid));
        let patch = |records: &[Arc<Record>]| {
            let pod = pods.cached(&records.first()?.pod);
            let pod =
                pod.filter(|it| !it.is_deleting && (!is_busy || records.iter().any(is_urgent)))?;
            let mut annotations =
                BTreeMap::from_iter(records.iter().filter_map(|it| missing(it, &pod)));
            annotations.extend(holds_of.and_then(|of| changed(of(&pod, records), &pod)));
            (!annotations.is_empty()).then(|| Patch {
                pod: pod.id.clone(),
                has_annotations: pod.has_annotations,
                annotations,
            })
        };
        records
            .chunk_by(|one, other| one.pod == other.pod)
            .filter_map(patch)
            .collect()
    };
    let write = async |Patch {
                           pod,
                           has_annotations,
                           annotations,
                       }: &Patch| {
        let seen = Seen {
            name: pod.name.as_str(),
            uid: pod.uid.as_str(),
            has_annotations: *has_annotations,
        };
        annotate(
            &Api::namespaced(client.clone(), pod.namespace.as_str()),
            seen,
            annotations,
        )
        .await
    };
    let mut changes = volumes.changes();
    let changed = async || {
        or_next_second(async {
            let _ = changes.changed().await;
            mounts.lock().note(Instant::now());
        })
        .await;
    };
    run_fair_work_queue(due, |patch| patch.pod.namespace.as_str(), changed, write).await;
}

/// An empty value removes its annotation.
fn missing(record: &Record, pod: &PodFacts) -> Option<(String, String)> {
    let set = |key: &str| {
        pod.annotations
            .get(key)
            .and_then(|time| time.parse::<Timestamp>().ok())
    };
    // Only there can a time be ours, and have been called off by a read.
    let may_be_called_off = record.renewal == Renewal::InPlace && record.swap.is_some();
    let key = (record.restart_at().is_some() || may_be_called_off)
        .then(|| restart_key(&record.volume_id));
    match (key, record.restart_at(), record.waited_until) {
        // A firm time that someone has changed stays as they want it, unless it is too late.
        (Some(key), Some(restart), _) => {
            let may_move = may_be_called_off && record.times.restart_at.is_none();
            let is_wrong = |set| set > restart || (may_move && set != restart);
            (set(&key).is_none_or(is_wrong)).then(|| (key, restart_value(restart)))
        }
        (Some(key), None, _) if pod.annotations.contains_key(&key) => Some((key, String::new())),
        (.., Some(mounted)) => set(MOUNTED_ANNOTATION)
            .is_none_or(|set| set < mounted)
            .then(|| (MOUNTED_ANNOTATION.to_owned(), mounted.to_string())),
        (.., None) => None,
    }
}

fn changed(holds: Option<Holds>, pod: &PodFacts) -> Option<(String, String)> {
    let json = holds.and_then(|it| serde_json::to_string(&it).ok());
    (json.as_ref() != pod.annotations.get(HOLDS_ANNOTATION))
        .then(|| (HOLDS_ANNOTATION.to_owned(), json.unwrap_or_default()))
}

/// The restart time that the Pod has for a volume, whoever put it there.
pub fn restart_time(pod: &PodFacts, volume_id: &str) -> Option<Timestamp> {
    pod.annotations.get(&restart_key(volume_id))?.parse().ok()
}

fn restart_key(volume_id: &str) -> String {
    let tag = digest(
        &SHA256,
        format!("secrets.stackable.tech/volume:{volume_id}").as_bytes(),
    );
    format!("{RESTART_ANNOTATION}{}", hex::encode(&tag.as_ref()[..16]))
}

fn restart_value(time: Timestamp) -> String {
    format!("{:.9}", time.display_with_offset(jiff::tz::Offset::UTC))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_annotation_is_spelt_as_secret_operator_spells_it() {
        assert_eq!(
            restart_key("00000000-0000-0000-0000-000000000000"),
            "restarter.stackable.tech/expires-at.b28305d7d66809d350dc7b1ed171a4d3"
        );
        assert_eq!(
            restart_value("2026-01-02T03:04:05.5Z".parse().unwrap()),
            "2026-01-02T03:04:05.500000000+00:00"
        );
    }
}
