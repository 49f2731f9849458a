//! Keeps the ClusterTrustBundle of each class that signs Pod certificates.

use std::{collections::BTreeMap, fmt};

use keyrail_api::pod_certificate::{bundle_name, signer_name};
use keyrail_kube::{CallError, call, run_work_queue};
use keyrail_runtime::clock;
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{
    Api,
    api::{DeleteParams, Patch, PatchParams},
    core::ApiResource,
};
use serde_json::{Value, json};

use super::{ClearOnDrop, class_status::warn_of_class};
use crate::{
    COMPONENT,
    classes::Entry,
    cluster_bundles::{Bundle, Watched},
    context::Context,
};

/// A class and its bundle's new PEM, or `None` to delete that.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Update(ObjectName, Option<String>);

impl fmt::Display for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "write ClusterTrustBundle {}", bundle_name(&self.0))
    }
}

pub async fn reconcile(context: &Context) {
    let mut versions = context
        .backends
        .auto_tls
        .cluster_bundles
        .watched
        .subscribe();
    loop {
        let watched = versions.borrow_and_update().clone();
        let working = async {
            match &watched {
                Some(watched) => publish(context, watched).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            _ = versions.changed() => {}
            () = working => {}
        }
    }
}

async fn publish(context: &Context, watched: &Watched) {
    let (resource, bundles) = (&watched.resource, &watched.mirror);
    let api = Api::<Bundle>::all_with(context.client.clone(), resource);
    let refusals = &context.backends.auto_tls.cluster_bundles.refusals;
    let _on_lost_lease = ClearOnDrop(refusals);
    tokio::join!(bundles.until_loaded(), context.classes.until_loaded());

    let due = || {
        let stored = bundles.values();
        let mut stored: BTreeMap<_, _> = stored.iter().map(|it| (it.0.as_str(), &**it)).collect();
        let mut updates = Vec::new();
        for entry in context.classes.entries() {
            // A class that cannot be read may still be a signer.
            if entry.is_signer || entry.backend.is_none() {
                let current = stored.remove(entry.name.as_str()).map(|(_, pem)| pem);
                updates.extend(wanted(&entry).filter(|it| it.1.as_ref() != current));
            }
        }
        updates.extend(stored.into_values().map(|it| Update(it.0.clone(), None)));
        let mut refusals = refusals.lock();
        let before = refusals.len();
        refusals.retain(|class, _| updates.iter().any(|it| it.0 == *class));
        if refusals.len() < before {
            context.inputs_changed.raise();
        }
        updates
    };
    let write = async |Update(class, pem): &Update| {
        let name = bundle_name(class);
        let Some(pem) = pem else {
            return match call(api.delete(&name, &DeleteParams::default())).await {
                Err(error) if !error.is_not_found() => Err(error),
                _ => Ok(()),
            };
        };
        let bundle = Patch::Apply(manifest(resource, class, pem));
        let written = call(api.patch(&name, &PatchParams::apply(COMPONENT).force(), &bundle)).await;
        if let Err(error) = &written {
            report(context, class, error);
        }
        written.map(drop)
    };
    let (mut classes, mut stored) = (context.classes_changed.subscribe(), bundles.changes());
    let changed = async || {
        tokio::select! {
            () = classes.any() => {}
            () = stored.any() => {}
        }
    };
    run_work_queue(due, changed, write).await;
}

/// `None` while the class has no trust to give. What it gave before stays.
fn wanted(entry: &Entry) -> Option<Update> {
    let class = entry.class.as_ref().ok()?;
    let bundle = class.as_signer().ok()?.cluster_trust_bundle(clock::now());
    let pem = keyrail_pki::bundle(&bundle.ok()?.0);
    (!pem.is_empty()).then(|| Update(class.name.clone(), Some(pem)))
}

fn manifest(resource: &ApiResource, class: &ObjectName, pem: &str) -> Value {
    json!({
        "apiVersion": resource.api_version,
        "kind": resource.kind,
        "metadata": {"name": bundle_name(class), "labels": {"app.kubernetes.io/part-of": "keyrail"}},
        "spec": {"signerName": signer_name(class), "trustBundle": pem},
    })
}

fn report(context: &Context, class: &ObjectName, error: &CallError) {
    let entry = context.classes.entry(class.as_str());
    if let Some(entry) = entry.filter(|_| !error.is_outage()) {
        let name = bundle_name(class);
        let message = format!(
            "ClusterTrustBundle {name} is not current, so a new CA waits to sign: {:.500}",
            error.to_string()
        );
        warn_of_class(context, &entry, &Notice::new(Reason::WriteFailed, &message));
        let refusals = &context.backends.auto_tls.cluster_bundles.refusals;
        if refusals.lock().insert(class.clone(), message.clone()) != Some(message) {
            context.inputs_changed.raise();
        }
    }
}
