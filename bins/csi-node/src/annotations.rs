//! Puts each volume's restart time on its Pod.
//!
//! The time is in the volume's record before the mount succeeds, so no crash can lose it, and no
//! mount waits for the API server. The write also wakes a kubelet that has paused the Pod's sync.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    time::Duration,
};

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use keyrail_api::pod::{MOUNTED_ANNOTATION, PodFacts, RESTART_ANNOTATION};
use keyrail_kube::{Seen, annotate, or_next_second, run_fair_work_queue};
use keyrail_node::{burst::Burst, context::Context};
use keyrail_volume::PodId;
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

pub async fn reconcile(Context { client, pods, .. }: &Context, volumes: &Volumes) {
    let mounts = Mutex::new(Burst::new(QUIET, LONGEST_DELAY));
    let due = || {
        // A patch costs more than a mount, so patches wait for a burst of mounts to end. The
        // exception is a mount that had to wait, whose kubelet may have paused the Pod's sync.
        let is_busy = mounts.lock().lasts_until(Instant::now()).is_some();
        let mut patches = HashMap::new();
        for record in volumes
            .records()
            .iter()
            .filter(|record| !is_busy || record.waited_until.is_some())
        {
            let Some(pod) = pods.cached(&record.pod).filter(|pod| !pod.is_deleting) else {
                continue;
            };
            let Some((key, value)) = missing(record, &pod) else {
                continue;
            };
            let empty = || Patch {
                pod: pod.id.clone(),
                has_annotations: pod.has_annotations,
                annotations: BTreeMap::new(),
            };
            patches
                .entry(pod.id.clone())
                .or_insert_with(empty)
                .annotations
                .insert(key, value);
        }
        patches.into_values().collect()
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

fn missing(record: &Record, pod: &PodFacts) -> Option<(String, String)> {
    let set = |key: &str| {
        pod.annotations
            .get(key)
            .and_then(|time| time.parse::<Timestamp>().ok())
    };
    match (record.times.restart_at, record.waited_until) {
        // A time that someone has changed stays as they want it, unless it is too late.
        (Some(restart), _) => Some((restart_key(&record.volume_id), restart_value(restart)))
            .filter(|(key, _)| set(key).is_none_or(|set| set > restart)),
        (None, Some(mounted)) => set(MOUNTED_ANNOTATION)
            .is_none_or(|set| set < mounted)
            .then(|| (MOUNTED_ANNOTATION.to_owned(), mounted.to_string())),
        (None, None) => None,
    }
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
