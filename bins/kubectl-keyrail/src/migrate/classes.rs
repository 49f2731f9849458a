//! The classes that the old driver has served, and the policies that they need under Keyrail.

use anyhow::{Context, Result};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use keyrail_api::secret_class::{SecretClass, Version};
use keyrail_issuance::policy::ClassPatch;
use keyrail_kube::CallError;
use kube::{
    Api, CustomResourceExt,
    api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams},
};
use serde_json::{Value, from_value, json};

use crate::{cluster::Cluster, policy::gaps::Gap};

/// They are in the stored version, and not parsed: one that Keyrail cannot use may still have a CA.
pub async fn read(cluster: &Cluster) -> Result<Vec<Value>> {
    match list(cluster).await {
        Err(error) if error.is_outage() && is_taken_over(cluster).await? => {
            anstream::eprintln!(
                "warning: no CA is saved and no policy written this time, as the classes cannot be read: {error}"
            );
            Ok(Vec::new())
        }
        read => read.context("cannot read the SecretClasses, whose CAs are to be saved"),
    }
}

/// Lists the classes in any version that can be read: secret-operator may serve only the older, and
/// its conversion may be gone.
async fn list(cluster: &Cluster) -> Result<Vec<Value>, CallError> {
    let mut outcome = Ok(Vec::new());
    for version in ["v1alpha2", "v1alpha1"] {
        let current = SecretClass::api_resource();
        let kind = ApiResource {
            version: version.into(),
            api_version: format!("{}/{version}", current.group),
            ..current
        };
        let api = Api::<DynamicObject>::all_with(cluster.client.clone(), &kind);
        match cluster.call(api.list(&ListParams::default())).await {
            Ok(classes) => {
                return Ok(classes
                    .iter()
                    .map(|it| Version::STORED.convert(json!(it)))
                    .collect());
            }
            Err(error) if error.is_not_found() => {}
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}

/// Whether an earlier run has come as far as the CRDs, and so has saved the CAs.
async fn is_taken_over(cluster: &Cluster) -> Result<bool> {
    let crd = cluster
        .get(
            cluster.all::<CustomResourceDefinition>(),
            SecretClass::crd_name(),
        )
        .await?;
    let converter = crd.and_then(|crd| crd.spec.conversion?.webhook?.client_config?.service);
    Ok(converter
        .is_some_and(|it| it.namespace == cluster.system && it.name == "conversion-webhook"))
}

/// It needs Keyrail's CRD, since secret-operator's drops a policy.
pub async fn close(cluster: &Cluster, gap: &Gap) -> Result<()> {
    let patch = match gap.addition.patch() {
        ClassPatch::Merge(patch) => Patch::Merge(patch),
        ClassPatch::Json(steps) => Patch::Json(from_value(steps)?),
    };
    let (classes, name) = (cluster.all::<SecretClass>(), gap.class.as_str());
    let patched = cluster
        .call(classes.patch_metadata(name, &PatchParams::default(), &patch))
        .await;
    patched
        .map(drop)
        .with_context(|| format!("cannot write the policy of SecretClass {name}"))
}
