//! Which of a Pod's volumes are Keyrail's.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{CSIVolumeSource, Pod};
use keyrail_api::{
    gate::SCHEDULING_GATE,
    pod::{PodFacts, PodView},
    pod_certificate, secrets_store,
};
use keyrail_volume::{ObjectName, keys};

use crate::target::Type;

/// `None` if it has no volume of the driver `secrets.stackable.tech`.
pub fn facts(pod: &Pod) -> Option<PodFacts> {
    let view: PodView = serde_json::from_value(serde_json::to_value(pod).ok()?).ok()?;
    view.facts()
}

/// Its Secrets Store volumes, with their names.
pub fn store_volumes(pod: &Pod) -> impl Iterator<Item = (&str, &CSIVolumeSource)> {
    let volumes = pod
        .spec
        .iter()
        .flat_map(|spec| spec.volumes.iter().flatten());
    volumes
        .filter_map(|volume| Some((volume.name.as_str(), volume.csi.as_ref()?)))
        .filter(|(_, csi)| csi.driver == secrets_store::DRIVER)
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
        || facts(pod).is_some()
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
