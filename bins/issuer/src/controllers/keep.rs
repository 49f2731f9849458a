//! The admission policy that refuses to delete Keyrail's namespace and CRDs, and with them every CA and
//! class.
//!
//! It is not among the manifests, since `kubectl delete -f` would remove it along with them. So it
//! outlives an uninstall.

use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use keyrail_api::{KEEP_ANNOTATION, KEEP_POLICY};
use keyrail_kube::{CallError, call};
use keyrail_runtime::Check;
use kube::{
    Api, Client, Resource,
    api::{Patch, PatchParams},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::COMPONENT;

const RETRY_AFTER: Duration = Duration::from_secs(5);

/// Writes it once, when a replica takes the Lease. It keeps each of `namespaces` without an annotation.
pub async fn install(client: &Client, namespaces: &[&str]) {
    let written = Check::detached(format!("ValidatingAdmissionPolicy {KEEP_POLICY}"));
    loop {
        let binding = json!({"policyName": KEEP_POLICY, "validationActions": ["Deny"]});
        let outcome = async {
            apply::<ValidatingAdmissionPolicy>(client, policy(namespaces)).await?;
            apply::<ValidatingAdmissionPolicyBinding>(client, binding).await
        }
        .await;
        let is_done = outcome.is_ok();
        written.report(outcome);
        if is_done {
            return;
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

fn policy(namespaces: &[&str]) -> Value {
    let rule = |group, resource| json!({"apiGroups": [group], "apiVersions": ["*"], "resources": [resource], "operations": ["DELETE"]});
    let is_own = format!(
        "request.kind.kind == 'Namespace' && oldObject.metadata.name in {}",
        json!(namespaces)
    );
    let keep = format!(
        "oldObject.metadata.?annotations[?'{KEEP_ANNOTATION}'].orValue({is_own} ? 'true' : 'false')"
    );
    json!({
        "failurePolicy": "Fail",
        "matchConstraints": {
            "resourceRules": [rule("", "namespaces"), rule("apiextensions.k8s.io", "customresourcedefinitions")],
        },
        "validations": [{
            // Kubernetes ends a deletion that has begun with a second one.
            "expression": format!("has(oldObject.metadata.deletionTimestamp) || {keep} == 'false'"),
            "reason": "Forbidden",
            "messageExpression": format!(
                "'Keyrail keeps this, since its CAs or classes would go with it. To destroy them, first run: \
                 kubectl annotate --overwrite ' + request.resource.resource + ' ' + oldObject.metadata.name \
                 + ' {KEEP_ANNOTATION}=false'"
            ),
        }],
    })
}

async fn apply<K>(client: &Client, spec: Value) -> Result<(), CallError>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug,
{
    let metadata = json!({"name": KEEP_POLICY, "labels": {"app.kubernetes.io/part-of": "keyrail"}});
    let object = json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "metadata": metadata, "spec": spec});
    let (api, forced) = (
        Api::<K>::all(client.clone()),
        PatchParams::apply(COMPONENT).force(),
    );
    call(api.patch_metadata(KEEP_POLICY, &forced, &Patch::Apply(object)))
        .await
        .map(drop)
}
