//! Which of a Pod's volumes are Keyrail's.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{CSIVolumeSource, Pod};
use keyrail_api::{
    gate::{SCHEDULING_GATE, references::mistaken_driver},
    pod::{PodFacts, PodView},
    pod_certificate, secrets_store, socket,
    summary::REPORT_ANNOTATION,
};
use keyrail_kube::CallError;
use keyrail_volume::{ObjectName, keys};

use crate::{cluster::Cluster, target::Type};

/// A DaemonSet that serves volumes, and reports on them.
#[derive(Clone, Copy)]
pub struct Daemon {
    pub name: &'static str,
    /// By which a namespace's user asks it for a report.
    pub annotation: &'static str,
}

impl Daemon {
    pub const CSI_NODE: Self = Self {
        name: "csi-node",
        annotation: REPORT_ANNOTATION,
    };
    pub const WORKLOAD_API: Self = Self {
        name: "workload-api",
        annotation: socket::REPORT_ANNOTATION,
    };

    pub fn of(driver: &str) -> Self {
        match driver {
            socket::DRIVER => Self::WORKLOAD_API,
            _ => Self::CSI_NODE,
        }
    }

    /// Those that have something to report of the Pod.
    pub fn serving(pod: &PodFacts) -> impl Iterator<Item = Self> + use<> {
        let of_files = (!pod.volumes.is_empty()).then_some(Self::CSI_NODE);
        let of_sockets = (!pod.sockets.is_empty()).then_some(Self::WORKLOAD_API);
        of_files.into_iter().chain(of_sockets)
    }

    /// The Pods of both kinds.
    pub async fn all_pods(cluster: &Cluster) -> Result<Vec<Pod>, CallError> {
        let mut pods = cluster.pods_of(Self::CSI_NODE.name, None).await?;
        pods.extend(cluster.pods_of(Self::WORKLOAD_API.name, None).await?);
        Ok(pods)
    }
}

/// `None` if it has no volume of the driver `secrets.stackable.tech`.
pub fn facts(pod: &Pod) -> Option<PodFacts> {
    facts_with_sockets(pod).filter(|it| !it.volumes.is_empty())
}

/// The same, but also for a Pod that has only volumes of `csi.spiffe.io`.
pub fn facts_with_sockets(pod: &Pod) -> Option<PodFacts> {
    let view: PodView = serde_json::from_slice(&serde_json::to_vec(pod).ok()?).ok()?;
    view.facts_with_sockets()
}

/// Its Secrets Store volumes, with their names.
pub fn store_volumes(pod: &Pod) -> impl Iterator<Item = (&str, &CSIVolumeSource)> {
    inline_volumes(pod).filter(|(_, csi)| csi.driver == secrets_store::DRIVER)
}

/// Those that were meant for Keyrail and name another driver, each with the fix.
pub fn misdirected_volumes(pod: &Pod) -> impl Iterator<Item = (&str, String)> {
    inline_volumes(pod).filter_map(|(name, csi)| Some((name, mistaken_driver(csi)?)))
}

fn inline_volumes(pod: &Pod) -> impl Iterator<Item = (&str, &CSIVolumeSource)> {
    let volumes = pod
        .spec
        .iter()
        .flat_map(|spec| spec.volumes.iter().flatten());
    volumes.filter_map(|volume| Some((volume.name.as_str(), volume.csi.as_ref()?)))
}

/// The volume and the class of each `podCertificate` source whose signer is Keyrail, each pair once.
pub fn signed_volumes(pod: &Pod) -> BTreeSet<(&str, ObjectName)> {
    let mut found = BTreeSet::new();
    for volume in pod
        .spec
        .iter()
        .flat_map(|spec| spec.volumes.iter().flatten())
    {
        let sources = volume
            .projected
            .iter()
            .flat_map(|it| it.sources.iter().flatten());
        let classes = sources
            .filter_map(|it| pod_certificate::class_of(&it.pod_certificate.as_ref()?.signer_name));
        found.extend(classes.map(|class| (volume.name.as_str(), class)));
    }
    found
}

pub fn provider_class(volume: &CSIVolumeSource) -> Option<&str> {
    let attributes = volume.volume_attributes.as_ref()?;
    attributes
        .get(secrets_store::CLASS_ATTRIBUTE)
        .map(|name| name.trim())
}

pub fn is_held(pod: &Pod) -> bool {
    let mut gates = pod
        .spec
        .iter()
        .flat_map(|spec| spec.scheduling_gates.iter().flatten());
    gates.any(|gate| gate.name == SCHEDULING_GATE)
}

pub fn uses_keyrail(pod: &Pod) -> bool {
    is_held(pod)
        || store_volumes(pod).next().is_some()
        || misdirected_volumes(pod).next().is_some()
        || facts_with_sockets(pod).is_some()
        || !signed_volumes(pod).is_empty()
}

/// Also for a volume whose other options are wrong.
pub fn uses_class(pod: &Pod, kind: Type, class: &ObjectName) -> bool {
    let is_it = |name: &str| ObjectName::typed(name).is_ok_and(|name| name == *class);
    if kind == Type::SecretProviderClass {
        return store_volumes(pod).any(|(_, volume)| provider_class(volume).is_some_and(is_it));
    }
    if signed_volumes(pod)
        .iter()
        .any(|(_, signer)| signer == class)
    {
        return true;
    }
    facts(pod).is_some_and(|facts| {
        let mut options = facts
            .volumes
            .iter()
            .flat_map(|volume| volume.options.iter());
        options.any(|(key, value)| key == keys::CLASS && is_it(value))
    })
}
