//! A Pod as it comes from the API server, without the fields that we never read.

mod access;
mod containers;
mod projected;
mod secrets_store;

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
};

use k8s_openapi::api::core::v1::{PersistentVolumeClaimVolumeSource, Pod, PodIP, Toleration};
use keyrail_volume::{DRIVER, PodId, keys, options::RawOptions};
use kube::{Resource, ResourceExt, api::ObjectMeta};
use serde::Deserialize;

use self::access::Lockouts;
use super::{HOLDS_ANNOTATION, MOUNTED_ANNOTATION, PodFacts, PodVolume, RESTART_ANNOTATION};
use crate::{
    socket::{self, SocketVolume},
    summary::{REPORT_ANNOTATION, REPORT_REQUESTED},
};

/// The attributes that the kubelet adds to a volume start so.
const KUBELET_PREFIX: &str = "csi.storage.k8s.io/";
const MOST_STRAYS: usize = 16;

/// A Pod with only the fields that Keyrail reads, which is cheaper to parse and keep.
#[derive(Clone, Deserialize, Resource)]
#[resource(inherit = Pod)]
pub struct PodView {
    /// The Pod's metadata.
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
    hostname: Option<String>,
    subdomain: Option<String>,
    host_network: bool,
    security_context: SecurityContext,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
    volumes: Vec<Volume>,
    node_selector: BTreeMap<String, String>,
    affinity: secrets_store::Affinity,
    tolerations: Vec<Toleration>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIP>,
    init_container_statuses: Vec<containers::ContainerStatus>,
    container_statuses: Vec<containers::ContainerStatus>,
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
    restart_policy: Option<String>,
    volume_mounts: Vec<Mount>,
    liveness_probe: Option<containers::Probe>,
    readiness_probe: Option<containers::Probe>,
    startup_probe: Option<containers::Probe>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Mount {
    name: String,
    mount_path: String,
    sub_path: String,
    sub_path_expr: String,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    name: String,
    csi: Option<Csi>,
    ephemeral: Option<Ephemeral>,
    persistent_volume_claim: Option<PersistentVolumeClaimVolumeSource>,
    projected: Option<crate::pod_certificate::ProjectedView>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Csi {
    driver: String,
    read_only: Option<bool>,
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

/// Shows only the name, because volume options may hold a password.
impl fmt::Debug for PodView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pod").field(&self.metadata.name).finish()
    }
}

impl PodView {
    /// What Keyrail keeps of the Pod. `None` if it has no Keyrail volume.
    pub fn facts(&self) -> Option<PodFacts> {
        self.facts_with_outside()
            .filter(|pod| !pod.volumes.is_empty())
    }

    /// Like [`Self::facts`], but also for a Pod that has only `podCertificate` sources or sockets.
    pub fn facts_for_issuer(&self) -> Option<PodFacts> {
        self.any_facts().filter(|pod| {
            !pod.volumes.is_empty() || pod.projected.is_some() || !pod.sockets.is_empty()
        })
    }

    /// Like [`Self::facts`], but also for a Pod that has only Secrets Store volumes.
    pub fn facts_with_outside(&self) -> Option<PodFacts> {
        self.any_facts()
            .filter(|pod| !pod.volumes.is_empty() || pod.outside.is_some())
    }

    /// Like [`Self::facts`], but also for a Pod that has only volumes of `csi.spiffe.io`.
    pub fn facts_with_sockets(&self) -> Option<PodFacts> {
        self.any_facts()
            .filter(|pod| !pod.volumes.is_empty() || !pod.sockets.is_empty())
    }

    fn any_facts(&self) -> Option<PodFacts> {
        let projected = self.projected().map(Box::new);
        let lockouts = self.lockouts();
        let outside = self.consumer(&lockouts).map(Box::new);
        let mounted = self.mounted_volumes();
        let volumes: Vec<_> = self
            .spec
            .volumes
            .iter()
            .filter_map(|volume| volume.as_ours(&lockouts, &mounted))
            .map(|volume| PodVolume {
                keyless_container: self.keyless_container(&volume),
                ..volume
            })
            .collect();
        let sockets = self.sockets();
        if volumes.is_empty() && outside.is_none() && sockets.is_empty() && projected.is_none() {
            return None;
        }
        let stores = outside
            .iter()
            .flat_map(|it| &it.volumes)
            .map(|it| (&it.name, &it.options));
        let ours = volumes
            .iter()
            .map(|it| (&it.name, &it.options))
            .chain(stores);
        let containers = self.containers(
            &ours.clone().map(|(name, _)| name.as_str()).collect(),
            ours.flat_map(|(_, options)| options.iter())
                .any(|(key, _)| key == keys::RELOAD_SIGNAL),
        );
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
        let annotations = self.annotations().iter().filter(|(key, value)| {
            key.starts_with(RESTART_ANNOTATION)
                || [MOUNTED_ANNOTATION, HOLDS_ANNOTATION].contains(&key.as_str())
                || ([REPORT_ANNOTATION, socket::REPORT_ANNOTATION].contains(&key.as_str())
                    && *value == REPORT_REQUESTED)
        });
        Some(PodFacts {
            id: PodId {
                namespace: self.namespace()?.try_into().ok()?,
                name: self.name_any().try_into().ok()?,
                uid: self.uid()?.try_into().ok()?,
            },
            created_at: self.creation_timestamp().map(|it| it.0).unwrap_or_default(),
            node: self.spec.node_name.parse().ok(),
            service_account: self.spec.service_account_name.clone(),
            hostname: self.spec.hostname.clone(),
            subdomain: self.spec.subdomain.clone(),
            containers,
            ips: self
                .status
                .pod_ips
                .iter()
                .filter_map(|ip| ip.ip.parse().ok())
                .collect(),
            is_on_host_network: self.spec.host_network,
            is_deleting: self.metadata.deletion_timestamp.is_some(),
            is_finished: matches!(self.status.phase.as_str(), "Succeeded" | "Failed"),
            is_mirror: self
                .annotations()
                .contains_key("kubernetes.io/config.mirror"),
            volumes,
            outside,
            projected,
            sockets,
            claims: self.spec.volumes.iter().filter_map(claim).collect(),
            annotations: annotations
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect(),
            has_annotations: !self.annotations().is_empty(),
        })
    }

    fn sockets(&self) -> Vec<SocketVolume> {
        let volumes = self.spec.volumes.iter();
        volumes
            .filter_map(|volume| Some((&volume.name, volume.csi.as_ref()?)))
            .filter(|(_, csi)| csi.driver == socket::DRIVER)
            .enumerate()
            .filter_map(|(position, (name, csi))| {
                let is_read_only = csi.read_only == Some(true);
                let attributes = &csi.volume_attributes;
                Some(SocketVolume::new(
                    name.parse().ok()?,
                    position,
                    is_read_only,
                    attributes,
                ))
            })
            .collect()
    }
}

impl Volume {
    fn as_ours(&self, lockouts: &Lockouts<'_>, mounted: &HashSet<&str>) -> Option<PodVolume> {
        let (options, strays) = match (&self.csi, &self.ephemeral) {
            (Some(csi), _) if csi.driver == DRIVER => {
                let attributes = &csi.volume_attributes;
                (attributes.iter().collect(), strays(attributes.keys()))
            }
            (
                _,
                Some(Ephemeral {
                    volume_claim_template: claim,
                }),
            ) => {
                let annotations = claim.metadata.annotations.iter().flatten();
                let options: RawOptions = annotations.clone().collect();
                // Users may have StorageClasses of their own for our driver.
                let is_ours =
                    claim.spec.storage_class_name.as_deref() == Some(DRIVER) || !options.is_empty();
                (
                    is_ours.then_some(options)?,
                    strays(annotations.map(|(key, _)| key)),
                )
            }
            _ => return None,
        };
        Some(PodVolume {
            name: self.name.parse().ok()?,
            is_inline: self.csi.is_some(),
            was_served: mounted.contains(&*self.name),
            options,
            strays,
            locked_out_container: lockouts.get(&*self.name).cloned(),
            keyless_container: None,
        })
    }
}

/// The first few keys that lack our prefixes.
fn strays<'a>(all: impl Iterator<Item = &'a String>) -> Vec<String> {
    let others = all.filter(|key| !keys::is_meant_for_us(key) && !key.starts_with(KUBELET_PREFIX));
    others.take(MOST_STRAYS).cloned().collect()
}

#[cfg(test)]
mod tests;
