//! Puts each volume's restart time on its Pod.
//!
//! The time is in the volume's record before the mount succeeds, so no crash can lose it, and no mount
//! waits for the API server. The write also wakes a kubelet that has paused the Pod's sync.

use std::{collections::BTreeMap, fmt};

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use keyrail_api::pod::RESTART_ANNOTATION;
use keyrail_kube::{annotate, work_off};
use keyrail_volume::PodId;
use kube::{Api, Client};

use crate::{pods::Pods, store::Store};

#[derive(Clone, PartialEq, Eq, Hash)]
struct Patch {
    pod: PodId,
    key: String,
    value: String,
}

impl fmt::Display for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "annotate Pod {} with {}", self.pod, self.key)
    }
}

pub async fn keep(client: &Client, pods: &Pods, store: &Store) {
    let due = || {
        let wanted = store.records().into_iter().filter_map(|record| {
            let (key, value) = (restart_key(&record.volume_id), restart_value(record.restart_at?));
            let pod = pods.cached(&record.pod).filter(|pod| !pod.is_deleting)?;
            // A time that someone has changed stays as they want it, unless it is too late.
            let is_in_time = |set: &String| set.parse().is_ok_and(|set: Timestamp| Some(set) <= record.restart_at);
            (!pod.restart_annotations.get(&key).is_some_and(is_in_time)).then(|| Patch {
                pod: pod.id.clone(),
                key,
                value,
            })
        });
        wanted.collect()
    };
    let write = async |Patch { pod, key, value }: &Patch| {
        let api = Api::<Pod>::namespaced(client.clone(), pod.namespace.as_str());
        annotate(&api, pod.name.as_str(), pod.uid.as_str(), &BTreeMap::from([(key.clone(), value.clone())])).await
    };
    let mut changes = store.changes();
    work_off(due, async || changes.changed().await.unwrap_or_default(), write).await;
}

fn restart_key(volume_id: &str) -> String {
    let tag = digest(&SHA256, format!("secrets.stackable.tech/volume:{volume_id}").as_bytes());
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
        assert_eq!(restart_value("2026-01-02T03:04:05.5Z".parse().unwrap()), "2026-01-02T03:04:05.500000000+00:00");
    }
}
