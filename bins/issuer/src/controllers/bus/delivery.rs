//! Gets changed credentials into the Pods that use them.
//!
//! The kubelet refreshes a Secret volume within a minute or two, but at once when its Pod changes,
//! so clients get an annotation. NATS reads its files only at start, so it is rolled.

use std::{collections::BTreeMap, fmt, time::Duration};

use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Pod};
use keyrail_kube::{CallError, Mirror, Seen, annotate, call, run_work_queue};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    core::PartialObjectMeta,
    runtime::watcher,
};
use serde_json::json;
use tokio::sync::watch;

use super::NATS;

/// On a Pod, the name of the bus identity that it mounts.
const IDENTITY_LABEL: &str = "keyrail.dev/bus-identity";
const REVISION: &str = "keyrail.dev/bus-revision";
/// The kubelet learns of a Secret and of a Pod through separate watches, and must see the Secret
/// first.
const SECRET_FIRST: Duration = Duration::from_millis(500);

/// The revision of each Secret, by its owner's name.
pub type Revisions = BTreeMap<&'static str, String>;

pub async fn deliver(client: &Client, namespace: &str, mut written: watch::Receiver<Revisions>) {
    let (settled, revisions) = watch::channel(Revisions::new());
    let settle = async {
        while written.changed().await.is_ok() {
            let latest = written.borrow_and_update().clone();
            tokio::time::sleep(SECRET_FIRST).await;
            settled.send_replace(latest);
        }
    };
    tokio::join!(
        settle,
        annotate_clients(client, namespace, revisions.clone()),
        roll_nats(Api::namespaced(client.clone(), namespace), revisions),
    );
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Stamp {
    name: String,
    uid: String,
    has_annotations: bool,
    revision: String,
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tell {} of new bus credentials", self.name)
    }
}

/// An object that mounts `owner`'s Secret, with the revision that it was last told of.
struct Consumer {
    owner: String,
    told: Stamp,
}

impl Consumer {
    fn new(
        object: &impl ResourceExt,
        owner: &str,
        annotations: Option<&BTreeMap<String, String>>,
    ) -> Option<Self> {
        let revision = annotations
            .and_then(|annotations| annotations.get(REVISION))
            .cloned()
            .unwrap_or_default();
        let has_annotations = !object.annotations().is_empty();
        let told = Stamp {
            name: object.name_any(),
            uid: object.uid()?,
            has_annotations,
            revision,
        };
        object.meta().deletion_timestamp.is_none().then(|| Self {
            owner: owner.to_owned(),
            told,
        })
    }
}

async fn annotate_clients(client: &Client, namespace: &str, revisions: watch::Receiver<Revisions>) {
    let metadata = Api::<PartialObjectMeta<Pod>>::namespaced(client.clone(), namespace);
    let pods = Api::namespaced(client.clone(), namespace);
    let consumers = Mirror::start(
        "bus clients",
        metadata,
        watcher::Config::default().labels(IDENTITY_LABEL),
        |pod| {
            Consumer::new(
                &pod,
                pod.labels().get(IDENTITY_LABEL)?,
                Some(pod.annotations()),
            )
        },
    );
    reconcile_stamps(&consumers, revisions, async |stamp| {
        let pod = Seen {
            name: &stamp.name,
            uid: &stamp.uid,
            has_annotations: stamp.has_annotations,
        };
        annotate(
            &pods,
            pod,
            &[(REVISION.to_owned(), stamp.revision.clone())].into(),
        )
        .await
    })
    .await;
}

async fn roll_nats(sets: Api<StatefulSet>, revisions: watch::Receiver<Revisions>) {
    let by_name = watcher::Config::default().fields(&format!("metadata.name={NATS}"));
    let consumers = Mirror::start("NATS StatefulSet", sets.clone(), by_name, |set| {
        Consumer::new(
            &set,
            NATS,
            set.spec
                .as_ref()?
                .template
                .metadata
                .as_ref()?
                .annotations
                .as_ref(),
        )
    });
    reconcile_stamps(&consumers, revisions, async |stamp| {
        let patch =
            Patch::Merge(json!({"spec": {"template": {"metadata": {"annotations": {REVISION: stamp.revision}}}}}));
        call(sets.patch_metadata(&stamp.name, &PatchParams::default(), &patch)).await.map(drop)
    })
    .await;
}

async fn reconcile_stamps(
    consumers: &Mirror<Consumer>,
    revisions: watch::Receiver<Revisions>,
    tell: impl AsyncFn(&Stamp) -> Result<(), CallError>,
) {
    let due = || {
        let revisions = revisions.borrow();
        let stale = |consumer: &Consumer| {
            let revision = revisions
                .get(&*consumer.owner)
                .filter(|revision| **revision != consumer.told.revision)?;
            Some(Stamp {
                revision: revision.clone(),
                ..consumer.told.clone()
            })
        };
        consumers
            .values()
            .iter()
            .filter_map(|consumer| stale(consumer))
            .collect()
    };
    let (mut objects, mut secrets) = (consumers.changes(), revisions.clone());
    let changed = async || {
        tokio::select! {
            () = objects.any() => {}
            Ok(()) = secrets.changed() => {}
        }
    };
    run_work_queue(due, changed, tell).await;
}
