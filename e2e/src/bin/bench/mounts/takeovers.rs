//! The first Pods with claims after a takeover, stage by stage, beside the same Pods at rest.

use std::{
    collections::HashSet,
    fmt::Debug,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::ready};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use keyrail_e2e::{
    Sandbox,
    measure::{CpuTimes, median_and_tail, row, until_idle},
    migration,
};
use kube::{
    Api, Resource, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde::de::DeserializeOwned;

use super::pods::{PODS, clear, start_and_keep, until_keys_are_ready, with_claim};

const STAGES: [&str; 5] = [
    "had its claim",
    "had its PersistentVolume",
    "had its claim bound",
    "was scheduled",
    "was Running",
];

pub async fn take_over(sandbox: &Sandbox) {
    migration::put_back_old_driver(&sandbox.cluster).await;
    let folder = tempfile::tempdir().expect("a temporary folder");
    migration::migrate(&folder.path().join("cas.json"), "--yes").await;
}

pub async fn compare(takeovers: usize) {
    let (mut first, mut at_rest) = (Rounds::default(), Rounds::default());
    for _ in 0..takeovers {
        // With a namespace each, a round does not see the volumes of the one before.
        let sandboxes = [Sandbox::new().await, Sandbox::new().await];
        take_over(&sandboxes[0]).await;
        first.add(&sandboxes[0]).await;
        until_keys_are_ready(&sandboxes[1].cluster).await;
        until_idle().await;
        at_rest.add(&sandboxes[1]).await;
    }
    for (stage, name) in STAGES.iter().enumerate() {
        row(
            format_args!("Straight after a takeover, the last of {PODS} Pods {name}"),
            first.of(stage),
            format!("{}, at rest", at_rest.of(stage)),
            "",
        );
    }
    row(
        "CPU time of a round",
        first.cpu.per(takeovers),
        at_rest.cpu.per(takeovers),
        "",
    );
}

#[derive(Default)]
struct Rounds {
    stages: Vec<[Duration; STAGES.len()]>,
    cpu: CpuTimes,
}

impl Rounds {
    async fn add(&mut self, sandbox: &Sandbox) {
        let (client, namespace) = (&sandbox.cluster.client, sandbox.namespace.as_str());
        let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace);
        let is_ours = |volume: &PersistentVolume| {
            let claim = volume.spec.as_ref().and_then(|it| it.claim_ref.as_ref());
            claim.and_then(|it| it.namespace.as_deref()) == Some(namespace)
        };
        let is_bound = |claim: &PersistentVolumeClaim| {
            claim.status.as_ref().and_then(|it| it.phase.as_deref()) == Some("Bound")
        };
        let work = async {
            tokio::join!(
                until_all(claims.clone(), |_| true),
                until_all(Api::all(client.clone()), is_ours),
                until_all(claims.clone(), is_bound),
                start_and_keep(sandbox, with_claim),
            )
        };
        let (claimed, provisioned, bound, pods) = self.cpu.during(work).await;
        let stages = [claimed, provisioned, bound, pods.scheduled, pods.running];
        eprintln!("{stages:.1?}");
        self.stages.push(stages);
        clear(sandbox).await;
    }

    fn of(&self, stage: usize) -> String {
        median_and_tail(&Vec::from_iter(self.stages.iter().map(|it| it[stage])))
    }
}

/// How long it takes until one object for each Pod has got that far.
async fn until_all<K>(api: Api<K>, has_got_there: impl Fn(&K) -> bool) -> Duration
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let (began, mut seen) = (Instant::now(), HashSet::new());
    watcher(api, watcher::Config::default())
        .applied_objects()
        .filter_map(|object| ready(object.ok()))
        .filter(|object| ready(has_got_there(object) && seen.insert(object.name_any())))
        .take(PODS)
        .count()
        .await;
    began.elapsed()
}
