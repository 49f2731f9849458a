//! Wakes a kubelet that has paused a new Pod before it asked for the Pod's claims.
//!
//! The API server lets a node read a claim only once it has noted that the Pod is on that node.
//! A kubelet that asks a moment earlier is refused, and pauses the Pod for 10 to 15 s. Any change to
//! the Pod ends the pause.

use std::{
    collections::{BTreeMap, HashMap},
    fmt, fs,
    ops::Range,
    path::Path,
    time::Duration,
};

use keyrail_api::pod::PodFacts;
use keyrail_kube::{Seen, annotate, next_second, run_fair_work_queue};
use keyrail_node::context::Context;
use keyrail_runtime::clock;
use keyrail_volume::{DRIVER, PodId};
use kube::Api;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::volumes::VolumeData;

const WOKEN_ANNOTATION: &str = "keyrail.dev/woken-at";
/// From when a Pod is first seen. Earlier the kubelet may just be busy, and later it has tried
/// again by itself. The work queue rests for 5 s after a job, so a Pod is woken at most twice.
const WORTH_WAKING: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(10);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Wake {
    pod: PodId,
    claims: usize,
}

impl fmt::Display for Wake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "wake the kubelet for Pod {}", self.pod)
    }
}

/// A Pod gets its IP after its volumes.
fn is_new(pod: &PodFacts) -> bool {
    pod.ips.is_empty() && !pod.is_deleting && !pod.is_finished
}

pub async fn run(
    Context {
        client,
        pods,
        kubelet,
        ..
    }: &Context,
) {
    let first_seen = Mutex::new(HashMap::<Wake, Instant>::new());
    let due = || {
        let mut first_seen = first_seen.lock();
        let starting = pods.all().into_iter().filter(|pod| is_new(pod));
        *first_seen = starting
            .map(|pod| Wake {
                pod: pod.id.clone(),
                claims: pod.volumes.iter().filter(|it| !it.is_inline).count(),
            })
            .filter(|wake| wake.claims > 0)
            .map(|wake| {
                let since = first_seen.get(&wake).copied();
                (wake, since.unwrap_or_else(Instant::now))
            })
            .collect();
        first_seen
            .iter()
            .filter(|(_, since)| WORTH_WAKING.contains(&since.elapsed()))
            .map(|(wake, _)| wake.clone())
            .collect()
    };
    let wake = async |job: &Wake| {
        let (volumes, claims) = (kubelet.volumes_of(&job.pod.uid), job.claims);
        let looked = clock::blocking(move || seems_paused(&volumes, claims)).await;
        let (Ok(true), Some(pod)) = (looked, pods.cached(&job.pod)) else {
            return Ok(());
        };
        let seen = Seen {
            name: pod.id.name.as_str(),
            uid: pod.id.uid.as_str(),
            has_annotations: pod.has_annotations,
        };
        let now = BTreeMap::from([(WOKEN_ANNOTATION.to_owned(), clock::now().to_string())]);
        let api = Api::namespaced(client.clone(), pod.id.namespace.as_str());
        annotate(&api, seen, &now).await
    };
    run_fair_work_queue(due, |job| job.pod.namespace.as_str(), next_second, wake).await;
}

/// The kubelet makes the parent of `csi_volumes` when it begins with a Pod, and a directory in
/// `csi_volumes` before it asks for a volume. That of a claim is named for its PersistentVolume.
fn seems_paused(csi_volumes: &Path, claims: usize) -> bool {
    let begun = fs::read_dir(csi_volumes).into_iter().flatten().flatten();
    let begun = begun
        .filter(|it| it.file_name().as_encoded_bytes().starts_with(b"pvc-"))
        .filter(|it| VolumeData::read(&it.path()).is_none_or(|it| it.driver_name == DRIVER));
    csi_volumes.parent().is_some_and(Path::exists) && begun.count() < claims
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_paused_if_the_kubelet_has_begun_with_it_and_not_with_each_claim() {
        for (directories, claims, expected) in [
            (&[][..], 1, false),
            (&["volumes"], 1, true),
            (&["volumes/csi/inline"], 1, true),
            (&["volumes/csi/pvc-1"], 1, false),
            (&["volumes/csi/pvc-1"], 2, true),
            (&["volumes/csi/pvc-foreign"], 1, true),
            (&["volumes/csi/pvc-1", "volumes/csi/pvc-2"], 1, false),
        ] {
            let pod = tempfile::tempdir().unwrap();
            for directory in directories {
                let path = pod.path().join(directory);
                fs::create_dir_all(&path).unwrap();
                let driver = if path.ends_with("pvc-foreign") {
                    "other"
                } else {
                    DRIVER
                };
                let note = serde_json::json!({"driverName": driver, "volumeHandle": "1"});
                fs::write(path.join("vol_data.json"), note.to_string()).unwrap();
            }
            assert_eq!(
                seems_paused(&pod.path().join("volumes/csi"), claims),
                expected,
                "{directories:?} for {claims}"
            );
        }
    }
}
