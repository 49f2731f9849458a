//! The admission policy that refuses to delete Keyrail's CRDs and the namespaces of its CAs.
//!
//! It is not among the manifests, since `kubectl delete -f` would remove it along with them. So it
//! outlives an uninstall.

use std::{collections::BTreeSet, time::Duration};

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

use crate::{COMPONENT, context::Context};

/// Each round looks at every Pod, if a class has its CA in a namespace of its own.
const ROUND: Duration = Duration::from_secs(5);

/// Writes it when a replica takes the Lease, and when the namespaces to keep change. `own` are always
/// among those.
pub async fn reconcile(context: &Context, own: [&str; 2]) {
    let in_order = Check::detached(format!("ValidatingAdmissionPolicy {KEEP_POLICY}"));
    let mut written = None;
    // A list from half-filled caches would leave namespaces out.
    context.until(|| !context.is_starting()).await;
    let (mut classes, mut pods) = (context.classes.changes(), context.pods.changes());
    loop {
        let kept = kept_namespaces(context, own);
        if written.as_ref() != Some(&kept) {
            let binding = json!({"policyName": KEEP_POLICY, "validationActions": ["Deny"]});
            let outcome = async {
                apply::<ValidatingAdmissionPolicy>(&context.client, policy(&kept)).await?;
                apply::<ValidatingAdmissionPolicyBinding>(&context.client, binding).await
            }
            .await;
            written = outcome.is_ok().then_some(kept);
            in_order.report(outcome);
        }
        tokio::time::sleep(ROUND).await;
        tokio::select! {
            () = classes.any() => {}
            () = pods.any() => {}
            () = async {}, if written.is_none() => {}
        }
    }
}

/// With those that hold a CA on which another namespace's Pods depend. One whose CA serves only its own
/// Pods takes them along, as a test's does.
fn kept_namespaces(context: &Context, own: [&str; 2]) -> BTreeSet<String> {
    let classes = context.classes.usable();
    let homes = classes.iter().filter_map(|class| {
        let home = &class.ca()?.settings.secret.namespace;
        (!own.contains(&home.as_str())).then_some((&class.name, home.as_str()))
    });
    let depended_on = context.pods.used_from_elsewhere(&homes.collect());
    depended_on
        .into_iter()
        .chain(own)
        .map(str::to_owned)
        .collect()
}

fn policy(namespaces: &BTreeSet<String>) -> Value {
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
                "'Keyrail keeps this, since CAs or classes would go with it. To destroy them, first run: \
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
