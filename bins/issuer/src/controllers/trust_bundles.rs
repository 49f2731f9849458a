//! Keeps the ClusterTrustBundle of each class that signs Pod certificates.

use std::{collections::BTreeMap, fmt};

use keyrail_api::pod_certificate::{bundle_name, class_of, signer_name};
use keyrail_kube::{CallError, Mirror, call, run_work_queue};
use keyrail_runtime::clock;
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, Patch, PatchParams},
    core::{ApiResource, NotUsed, Object},
    runtime::watcher,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::class_status::warn_of_class;
use crate::{COMPONENT, classes::Entry, context::Context};

/// It is the same in every version.
type Bundle = Object<Spec, NotUsed>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    signer_name: String,
    trust_bundle: String,
}

/// A class and its bundle's new PEM, or `None` to delete that.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Update(ObjectName, Option<String>);

impl fmt::Display for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "write ClusterTrustBundle {}", bundle_name(&self.0))
    }
}

pub async fn reconcile(context: &Context) {
    let work = async |resource: &ApiResource| publish(context, resource).await;
    let api = &context.certificates_api;
    api.while_served(|served| served.bundles, work).await;
}

async fn publish(context: &Context, resource: &ApiResource) {
    let api = Api::<Bundle>::all_with(context.client.clone(), resource);
    // An administrator may add bundles of other names to our signers.
    let ours = |bundle: Bundle| {
        let class = class_of(&bundle.spec.signer_name)?;
        (bundle.name_any() == bundle_name(&class)).then_some((class, bundle.spec.trust_bundle))
    };
    let everything = watcher::Config::default();
    let bundles = Mirror::start("ClusterTrustBundles", api.clone(), everything, ours);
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
            report(context, class, error).await;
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

async fn report(context: &Context, class: &ObjectName, error: &CallError) {
    let entry = context.classes.entry(class.as_str());
    if let Some(entry) = entry.filter(|_| !error.is_outage()) {
        let name = bundle_name(class);
        let message = format_args!("ClusterTrustBundle {name} is not current, because {error}");
        warn_of_class(context, &entry, &Notice::new(Reason::WriteFailed, message));
    }
}
