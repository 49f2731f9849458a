//! The part of a Pod that asks for Kubernetes' own Pod certificates.

use keyrail_issuance::pod_certificate::{OPTIONS, meant_option};
use keyrail_volume::keys;
use kube::ResourceExt;

use super::PodView;
use crate::pod_certificate::Projected;

/// How many annotations are checked for a misspelling. A tenant chooses their number.
const MOST_CHECKED: usize = 64;

impl PodView {
    pub(super) fn projected(&self) -> Option<Projected> {
        let volumes = self.spec.volumes.iter();
        let sources: Vec<_> = volumes
            .filter_map(|volume| Some(volume.projected.as_ref()?.sources(&volume.name)))
            .flatten()
            .collect();
        if sources.is_empty() {
            return None;
        }
        let annotations = self.annotations();
        let options = OPTIONS
            .iter()
            .filter_map(|key| annotations.get_key_value(*key));
        let misspelt = annotations
            .iter()
            .take(MOST_CHECKED)
            .filter(|(key, _)| keys::is_meant_for_us(key) && meant_option(key).is_some());
        Some(Projected {
            sources,
            pod_annotations: options
                .chain(misspelt)
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect(),
            has_started: !matches!(self.status.phase.as_str(), "" | "Pending"),
        })
    }
}
