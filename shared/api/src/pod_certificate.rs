//! Kubernetes' own Pod certificates: the names of a class's signer, and the sources that use it.

use std::{collections::HashSet, time::Duration};

use keyrail_fair::weight;
use keyrail_issuance::pod_certificate::{Annotations, CertificateOptions};
use keyrail_volume::{ObjectName, duration::DAY};
use serde::Deserialize;
use serde_json::Value;

const SIGNER_PREFIX: &str = "keyrail.dev/";
/// The condition of a class that says whether it signs PodCertificateRequests.
pub const CONDITION: &str = "SignsPodCertificates";

/// `keyrail.dev/<class>`.
pub fn signer_name(class: &ObjectName) -> String {
    format!("{SIGNER_PREFIX}{class}")
}

/// The class that a signer's name stands for, if the signer is Keyrail.
pub fn class_of(signer_name: &str) -> Option<ObjectName> {
    signer_name.strip_prefix(SIGNER_PREFIX)?.parse().ok()
}

/// The name of the class's ClusterTrustBundle. Kubernetes prescribes all but the last part.
pub fn bundle_name(class: &ObjectName) -> String {
    format!("{}:bundle", signer_name(class).replace('/', ":"))
}

/// What a Pod asks of Keyrail's signers.
#[derive(Clone, Debug, PartialEq)]
pub struct Projected {
    /// Its `podCertificate` sources. There is at least one.
    pub sources: Vec<Source>,
    /// Those of the Pod's own annotations that are options, or were meant to be. Kubernetes 1.34
    /// has no other place for them.
    pub pod_annotations: Annotations,
    /// The Pod is no longer pending, so it has had all of its certificates.
    pub has_started: bool,
}

impl Projected {
    /// About how many bytes it takes.
    pub fn weight(&self) -> usize {
        let of_source = |it: &Source| {
            weight::of_strings([it.volume.as_str(), it.class.as_str()])
                + weight::of_map(&it.annotations)
        };
        weight::of_map(&self.pod_annotations) + self.sources.iter().map(of_source).sum::<usize>()
    }
}

/// A `podCertificate` source that names one of Keyrail's signers.
#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    /// The projected volume that it is in.
    pub volume: ObjectName,
    /// The signer's class.
    pub class: ObjectName,
    /// Its `maxExpirationSeconds`.
    pub longest: Duration,
    /// Its `userAnnotations`.
    pub annotations: Annotations,
}

/// A volume's `projected`, in any release of Kubernetes. k8s-openapi's lacks `userAnnotations`.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ProjectedView {
    sources: Option<Vec<SourceView>>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SourceView {
    pod_certificate: Option<CertificateView>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CertificateView {
    signer_name: String,
    max_expiration_seconds: Option<u32>,
    user_annotations: Annotations,
}

impl ProjectedView {
    /// Its sources that are Keyrail's. `volume` is the volume's name.
    pub fn sources(&self, volume: &str) -> impl Iterator<Item = Source> {
        self.sources.iter().flatten().filter_map(move |source| {
            let source = source.pod_certificate.as_ref()?;
            Some(Source {
                class: class_of(&source.signer_name)?,
                volume: volume.parse().ok()?,
                longest: longest(source.max_expiration_seconds),
                annotations: source.user_annotations.clone(),
            })
        })
    }
}

/// What a `maxExpirationSeconds` stands for.
pub fn longest(seconds: Option<u32>) -> Duration {
    seconds.map_or(DAY, |seconds| Duration::from_secs(seconds.into()))
}

/// The mistakes in the `userAnnotations` of a Pod's spec, for which its requests would be denied.
pub fn mistakes(spec: &Value) -> Vec<String> {
    let volumes = || spec["volumes"].as_array().into_iter().flatten();
    let claims: HashSet<_> = volumes()
        .filter(|it| it["ephemeral"].is_object() || it["persistentVolumeClaim"].is_object())
        .filter_map(|it| it["name"].as_str())
        .collect();
    let mistake = |source: Source| {
        let has_claim = |volume: &ObjectName| claims.contains(volume.as_str());
        let fault =
            CertificateOptions::parse(&source.class, &source.annotations, has_claim).err()?;
        Some(format!("volume {}: {fault}", source.volume))
    };
    let mut mistakes = Vec::new();
    for volume in volumes() {
        let projected = ProjectedView::deserialize(&volume["projected"]).unwrap_or_default();
        let name = volume["name"].as_str().unwrap_or_default();
        mistakes.extend(projected.sources(name).filter_map(mistake));
    }
    mistakes
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_annotations_for_our_signers_are_checked() {
        let volume = |name, signer, scope| {
            let annotations = json!({"secrets.stackable.tech/scope": scope});
            let source = json!({"signerName": signer, "userAnnotations": annotations});
            json!({"name": name, "projected": {"sources": [{"podCertificate": source}, {}]}})
        };
        let found = mistakes(&json!({"volumes": [
            volume("right", "keyrail.dev/tls", "listener-volume=in"),
            volume("wrong", "keyrail.dev/tls", "listener-volume=right"),
            volume("theirs", "example.org/tls", "anything"),
            {"name": "in", "persistentVolumeClaim": {}},
        ]}));
        assert!(
            matches!(&found[..], [it] if it.starts_with("volume wrong: option")),
            "{found:?}"
        );
    }

    #[test]
    fn only_a_signer_of_our_domain_stands_for_a_class() {
        let class = "a.b".parse().unwrap();
        assert_eq!(bundle_name(&class), "keyrail.dev:a.b:bundle");
        assert_eq!(class_of(&signer_name(&class)), Some(class));
        for other in ["keyrail.dev/", "keyrail.dev.example/tls", "example.org/tls"] {
            assert_eq!(class_of(other), None, "{other}");
        }
    }
}
