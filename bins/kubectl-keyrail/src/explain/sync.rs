//! Where a SecretSync stands, and which one a Pod waits for.

use k8s_openapi::api::core::v1::Pod;
use keyrail_api::{
    gate::{Kind, references::References},
    secrets_store::{SecretSync, SecretSyncStatus},
};
use keyrail_volume::Reason;
use kube::{ResourceExt, api::ListParams};

use crate::{
    cluster::Cluster,
    output::{Finding, State, quoted},
};

const STEP: &str = "sync";

pub fn step(sync: &SecretSync) -> Finding {
    let (namespace, name) = (sync.namespace().unwrap_or_default(), sync.name_any());
    let seen = sync
        .condition("Ready")
        .filter(|it| it.observed_generation == sync.metadata.generation);
    let Some(ready) = seen else {
        return Finding::new(
            STEP,
            State::Waiting,
            "store-sync has not looked at it yet: it needs the component secret-sync",
        );
    };
    if ready.status == "True" {
        return Finding::new(STEP, State::Ok, &ready.message);
    }
    let class = quoted(&sync.spec.secret_provider_class_name);
    let fix = match Reason::named(&ready.reason) {
        Some(Reason::InvalidClass | Reason::TemplateFailed) => {
            format!("edit secretproviderclass {class}")
        }
        Some(Reason::InvalidSpec | Reason::SecretNotSynced) => format!("edit secretsync {name}"),
        _ => format!("describe secretsync {name}"),
    };
    let kept = if is_created(sync) {
        "its last good Secret stays, since "
    } else {
        ""
    };
    Finding::stuck(
        STEP,
        format_args!("{kept}{}", ready.message),
        format_args!("kubectl -n {namespace} {fix}"),
    )
}

fn is_created(sync: &SecretSync) -> bool {
    sync.condition(SecretSyncStatus::CREATED)
        .is_some_and(|it| it.status == "True")
}

/// The SecretSync of a Secret that a pending Pod needs, or pulls its image with, if that is in trouble.
pub async fn awaited(cluster: &Cluster, pod: &Pod) -> Option<Finding> {
    let spec = pod.spec.as_ref()?;
    pod.status
        .as_ref()
        .filter(|it| it.phase.as_deref() == Some("Pending"))?;
    let needs = References::of(spec)
        .needs
        .into_iter()
        .filter(|it| it.kind == Kind::Secret);
    let pulls = spec
        .image_pull_secrets
        .iter()
        .flatten()
        .map(|it| it.name.clone());
    let names = Vec::from_iter(needs.map(|it| it.name).chain(pulls));
    names.first()?;
    let is_anothers = |it: &SecretSync| {
        it.fault()
            .is_some_and(|it| Reason::named(&it.reason) == Some(Reason::NotOwned))
    };
    // The component is optional.
    let syncs = cluster.list(
        cluster.within::<SecretSync>(&pod.namespace()?),
        ListParams::default(),
    );
    let sync = syncs
        .await
        .ok()?
        .into_iter()
        .find(|it| !is_created(it) && !is_anothers(it) && names.contains(&it.name_any()))?;
    let step = step(&sync);
    Some(Finding {
        detail: format!(
            "it waits for SecretSync {}: {}",
            sync.name_any(),
            step.detail
        ),
        ..step
    })
}
