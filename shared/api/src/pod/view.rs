//! A Pod as it comes from the API server, without the fields that we never read.

mod outside;

use std::{collections::BTreeMap, fmt};

use k8s_openapi::api::core::v1::{PersistentVolumeClaimVolumeSource, Pod, PodIP, Toleration};
use keyrail_volume::{DRIVER, PodId, options::RawOptions};
use kube::{Resource, ResourceExt, api::ObjectMeta};
use serde::Deserialize;

use super::{MOUNTED_ANNOTATION, PodFacts, PodVolume, RESTART_ANNOTATION};

#[derive(Clone, Deserialize, Resource)]
#[resource(inherit = Pod)]
pub struct PodView {
    pub metadata: ObjectMeta,
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    service_account_name: String,
    subdomain: Option<String>,
    security_context: SecurityContext,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
    volumes: Vec<Volume>,
    node_selector: BTreeMap<String, String>,
    affinity: outside::Affinity,
    tolerations: Vec<Toleration>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIP>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SecurityContext {
    run_as_user: Option<i64>,
    run_as_group: Option<i64>,
    run_as_non_root: Option<bool>,
    fs_group: Option<i64>,
    supplemental_groups: Vec<i64>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    security_context: SecurityContext,
    volume_mounts: Vec<Mount>,
}

#[derive(Clone, Deserialize)]
struct Mount {
    name: String,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    name: String,
    csi: Option<Csi>,
    ephemeral: Option<Ephemeral>,
    persistent_volume_claim: Option<PersistentVolumeClaimVolumeSource>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Csi {
    driver: String,
    volume_attributes: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Ephemeral {
    volume_claim_template: ClaimTemplate,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct ClaimTemplate {
    metadata: ObjectMeta,
    spec: ClaimSpec,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimSpec {
    storage_class_name: Option<String>,
}

/// Volume options may hold a password.
impl fmt::Debug for PodView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pod").field(&self.metadata.name).finish()
    }
}

impl PodView {
    /// `None` for a Pod that has no Keyrail volume.
    pub fn facts(&self) -> Option<PodFacts> {
        self.facts_with_outside()
            .filter(|pod| !pod.volumes.is_empty())
    }

    /// The same, but a volume from an outside store counts too.
    pub fn facts_with_outside(&self) -> Option<PodFacts> {
        let outside = self.consumer().map(Box::new);
        let volumes: Vec<_> = self
            .spec
            .volumes
            .iter()
            .filter_map(|volume| self.keyrail_volume(volume))
            .collect();
        if volumes.is_empty() && outside.is_none() {
            return None;
        }
        let claim = |volume: &Volume| {
            let ephemeral = volume
                .ephemeral
                .as_ref()
                .map(|_| format!("{}-{}", self.name_any(), volume.name));
            let claim = ephemeral.or(volume
                .persistent_volume_claim
                .as_ref()
                .map(|claim| claim.claim_name.clone()));
            volume.name.parse().ok().zip(claim)
        };
        let annotations = self
            .annotations()
            .iter()
            .filter(|(key, _)| key.starts_with(RESTART_ANNOTATION) || *key == MOUNTED_ANNOTATION);
        Some(PodFacts {
            id: PodId {
                namespace: self.namespace()?.try_into().ok()?,
                name: self.name_any().try_into().ok()?,
                uid: self.uid()?.try_into().ok()?,
            },
            node: self.spec.node_name.parse().ok(),
            service_account: self.spec.service_account_name.clone(),
            subdomain: self.spec.subdomain.clone(),
            ips: self
                .status
                .pod_ips
                .iter()
                .filter_map(|ip| ip.ip.parse().ok())
                .collect(),
            is_deleting: self.metadata.deletion_timestamp.is_some(),
            is_finished: matches!(self.status.phase.as_str(), "Succeeded" | "Failed"),
            is_mirror: self
                .annotations()
                .contains_key("kubernetes.io/config.mirror"),
            volumes,
            outside,
            claims: self.spec.volumes.iter().filter_map(claim).collect(),
            annotations: annotations
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect(),
            has_annotations: !self.annotations().is_empty(),
        })
    }

    fn keyrail_volume(&self, volume: &Volume) -> Option<PodVolume> {
        let options = match (&volume.csi, &volume.ephemeral) {
            (Some(csi), _) if csi.driver == DRIVER => csi.volume_attributes.iter().collect(),
            (
                _,
                Some(Ephemeral {
                    volume_claim_template: claim,
                }),
            ) => {
                let options: RawOptions = claim.metadata.annotations.iter().flatten().collect();
                // Users may have StorageClasses of their own for our driver.
                let is_ours =
                    claim.spec.storage_class_name.as_deref() == Some(DRIVER) || !options.is_empty();
                is_ours.then_some(options)?
            }
            _ => return None,
        };
        Some(PodVolume {
            name: volume.name.parse().ok()?,
            is_inline: volume.csi.is_some(),
            options,
            locked_out_container: self.locked_out_of(volume),
        })
    }

    fn locked_out_of(&self, volume: &Volume) -> Option<String> {
        let mut containers = self
            .spec
            .init_containers
            .iter()
            .chain(&self.spec.containers);
        let locked_out = containers.find(|container| {
            container
                .volume_mounts
                .iter()
                .any(|mount| mount.name == volume.name)
                && self.is_locked_out(container)
        });
        locked_out.map(|container| container.name.clone())
    }

    fn is_locked_out(&self, container: &Container) -> bool {
        let (own, pod) = (&container.security_context, &self.spec.security_context);
        let is_non_root = match own.run_as_user.or(pod.run_as_user) {
            Some(user) => user != 0,
            None => own.run_as_non_root.or(pod.run_as_non_root) == Some(true),
        };
        let in_root_group = own.run_as_group.or(pod.run_as_group) == Some(0)
            || pod.supplemental_groups.contains(&0);
        is_non_root && !in_root_group && pod.fs_group.is_none()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn facts(security_context: Value, volumes: Value) -> Option<PodFacts> {
        let pod = json!({
            "metadata": {"namespace": "demo", "name": "web", "uid": "1"},
            "spec": {
                "nodeName": "node1",
                "securityContext": security_context,
                "containers": [{"name": "main", "volumeMounts": [{"name": "tls"}]}],
                "volumes": volumes,
            },
        });
        serde_json::from_value::<PodView>(pod).unwrap().facts()
    }

    fn claim(name: &str, storage_class: &str, annotations: Value) -> Value {
        let template = json!({"metadata": {"annotations": annotations}, "spec": {"storageClassName": storage_class}});
        json!({"name": name, "ephemeral": {"volumeClaimTemplate": template}})
    }

    #[test]
    fn only_keyrail_volumes_are_kept() {
        let listener = claim(
            "in",
            "listeners",
            json!({"listeners.stackable.tech/listener-class": "x"}),
        );
        assert_eq!(
            facts(
                json!({}),
                json!([listener, {"name": "other", "csi": {"driver": "other"}}])
            ),
            None
        );
        let volumes = json!([
            listener,
            claim("bare", DRIVER, json!({})),
            claim("own-class", "mine", json!({"secrets.stackable.tech/class": "tls"})),
            {"name": "inline", "csi": {"driver": DRIVER}},
        ]);
        let names: Vec<_> = facts(json!({}), volumes)
            .unwrap()
            .volumes
            .iter()
            .map(|v| v.name.to_string())
            .collect();
        assert_eq!(names, ["bare", "own-class", "inline"]);
    }

    #[test]
    fn a_listener_scope_must_name_a_claim_of_the_pod() {
        let options = json!({"secrets.stackable.tech/class": "tls", "secrets.stackable.tech/scope": "listener-volume=in"});
        for (listener, is_valid) in [
            (
                json!({"name": "in", "persistentVolumeClaim": {"claimName": "c"}}),
                true,
            ),
            (json!({"name": "in", "emptyDir": {}}), false),
            (claim("out", "listeners", json!({})), false),
        ] {
            let pod = facts(
                json!({}),
                json!([claim("tls", DRIVER, options.clone()), listener]),
            )
            .unwrap();
            assert_eq!(pod.options(&pod.volumes[0]).is_ok(), is_valid, "{listener}");
        }
    }

    #[test]
    fn a_container_is_locked_out_when_it_is_not_root_and_has_no_group_that_reads() {
        for (context, is_locked_out) in [
            (json!({}), false),
            (json!({"runAsUser": 0}), false),
            (json!({"runAsUser": 1000}), true),
            (json!({"runAsNonRoot": true}), true),
            (json!({"runAsUser": 1000, "fsGroup": 1000}), false),
            (json!({"runAsUser": 1000, "runAsGroup": 0}), false),
        ] {
            let pod = facts(context.clone(), json!([claim("tls", DRIVER, json!({}))])).unwrap();
            assert_eq!(
                pod.volumes[0].locked_out_container.is_some(),
                is_locked_out,
                "{context}"
            );
        }
    }
}
