//! SecretProviderClassPodStatus objects.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use keyrail_api::secrets_store::{ObjectStatus, PodStatus, pod_status_resource};
use keyrail_kube::{CallError, call, save};
use keyrail_volume::{ObjectName, PodId};
use kube::{Api, Client, ResourceExt, api::DynamicObject};
use serde_json::json;

const NODE_LABEL: &str = "internal.secrets-store.csi.k8s.io/node-name";

/// Creates or updates the Pod's status object. Returns whether a write was needed.
pub async fn write(
    client: &Client,
    pod: &PodId,
    node: &ObjectName,
    class: &str,
    target_path: &str,
    objects: &BTreeMap<String, String>,
) -> Result<bool, CallError> {
    let resource = pod_status_resource();
    let name = shorten(format!("{}-{}-{class}", pod.name, pod.namespace), 253);
    let api =
        Api::<DynamicObject>::namespaced_with(client.clone(), pod.namespace.as_str(), &resource);
    let stored = call(api.get_opt(&name)).await?;
    let mut wanted = stored
        .clone()
        .unwrap_or_else(|| DynamicObject::new(&name, &resource));
    let objects = objects.iter().map(|(id, version)| ObjectStatus {
        id: Some(id.clone()),
        version: Some(version.clone()),
    });
    let status = PodStatus {
        pod_name: Some(pod.name.to_string()),
        secret_provider_class_name: Some(class.to_owned()),
        target_path: Some(target_path.to_owned()),
        mounted: Some(true),
        objects: Some(objects.collect()),
    };
    wanted.data = json!({"status": status});
    wanted
        .labels_mut()
        .insert(NODE_LABEL.to_owned(), shorten(node.to_string(), 63));
    // Replaced, since a StatefulSet's next Pod has the same name.
    wanted.metadata.owner_references = Some(vec![OwnerReference {
        api_version: "v1".to_owned(),
        kind: "Pod".to_owned(),
        name: pod.name.to_string(),
        uid: pod.uid.to_string(),
        ..OwnerReference::default()
    }]);
    if stored.is_some_and(|stored| stored.data == wanted.data && stored.metadata == wanted.metadata)
    {
        return Ok(false);
    }
    save(&api, &wanted).await.map(|_| true)
}

/// Cuts a name to `limit`, ending it with a hash. That is FNV-1a, because it must be the same in
/// every release.
fn shorten(name: String, limit: usize) -> String {
    if name.len() <= limit {
        return name;
    }
    let step = |digest: u64, byte| (digest ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    let digest = name.bytes().fold(0xcbf2_9ce4_8422_2325, step);
    format!(
        "{}-{digest:016x}",
        name[..name.floor_char_boundary(limit - 17)].trim_end_matches(['.', '-'])
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_fit_and_stay_apart() {
        assert_eq!(shorten("web-ns-app".to_owned(), 63), "web-ns-app");
        let [one, other] =
            ["a", "b"].map(|class| shorten(format!("{}-{class}", "p.".repeat(200)), 253));
        assert!(
            one != other && one.parse::<ObjectName>().is_ok() && !one.contains(".-"),
            "{one}"
        );
    }
}
