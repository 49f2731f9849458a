//! Holds a request against its Pod. It does no I/O, and knows nothing of the class.
//!
//! The API server does not compare a request's annotations or lifetime with the Pod's spec, nor on
//! 1.34 its signer. Unchecked, a node could ask for any name that the namespace may have.

use keyrail_api::{pod::PodFacts, pod_certificate::Source};
use keyrail_issuance::pod_certificate::{Annotations, CertificateOptions, OPTIONS};
use keyrail_pki::PublicKey;
use keyrail_volume::{Notice, ObjectName, Reason, keys};
use kube::core::ApiResource;

use super::{Unsigned, request::Request};
use crate::backend::NotServed;

/// The version of 1.34, whose sources and requests have no annotations.
const WITHOUT_ANNOTATIONS: &str = "v1alpha1";

pub struct Case<'a> {
    pub request: &'a Request,
    /// Unless its node may not ask for it, or it is not as the request says.
    pub pod: Option<&'a PodFacts>,
    /// The one of the Pod's sources that the request is for.
    source: Option<&'a Source>,
}

/// What is left for the class to judge.
#[derive(Debug)]
pub struct Checked<'a> {
    pub public_key: &'a PublicKey,
    pub options: CertificateOptions,
    pub warnings: Vec<Notice>,
}

impl<'a> Case<'a> {
    pub fn new(request: &'a Request, pod: Option<&'a PodFacts>) -> Self {
        let pod = pod.filter(|pod| pod.service_account == request.service_account);
        // A request names no source. Those that it fits would all get the same names.
        let fits = |source: &&Source| {
            source.class == request.class
                && source.annotations == request.annotations
                && source.longest >= request.longest
        };
        let sources = pod.iter().flat_map(|pod| pod.certificate_sources());
        Self {
            request,
            pod,
            source: sources.filter(fits).min_by_key(|source| source.longest),
        }
    }

    pub fn volume(&self) -> Option<&'a ObjectName> {
        self.source.map(|source| &source.volume)
    }

    pub fn is_renewal(&self) -> bool {
        let projected = self.pod.and_then(|pod| pod.projected.as_ref());
        projected.is_some_and(|it| it.has_started)
    }

    /// `resource` is the version in which the request was read.
    pub(super) fn check(&self, resource: &ApiResource) -> Result<Checked<'a>, Unsigned> {
        let pod = self.pod.filter(|_| self.source.is_some()).ok_or_else(|| {
            let cause = "that node has no such Pod with a podCertificate source that asks for this";
            Unsigned::Denied(Notice::new(Reason::Forbidden, cause))
        })?;
        let public_key = self.public_key()?;
        let (options, warnings) = match resource.version == WITHOUT_ANNOTATIONS {
            true => self.options_from_pod(pod)?,
            false => (self.options_from_source(pod)?, Vec::new()),
        };
        Ok(Checked {
            public_key,
            options,
            warnings,
        })
    }

    fn public_key(&self) -> Result<&'a PublicKey, Unsigned> {
        match &self.request.public_key {
            Some(Ok(key)) => Ok(key),
            Some(Err(fault)) => Err(Unsigned::Denied(Notice::new(
                Reason::UnsupportedKeyType,
                format_args!("{fault}: use the keyType ECDSAP256"),
            ))),
            None => Err(waiting(Notice::new(
                Reason::ApiNotServed,
                "the request's key cannot be read through certificates.k8s.io/v1: \
                 upgrade the node's kubelet to 1.36, or have the API server serve v1beta1",
            ))),
        }
    }

    /// A Pod's annotations can be corrected while it waits.
    fn options_from_pod(
        &self,
        pod: &PodFacts,
    ) -> Result<(CertificateOptions, Vec<Notice>), Unsigned> {
        let (known, misspelt): (Annotations, Annotations) = pod_annotations(pod)
            .map(|(key, value)| (key.clone(), value.clone()))
            .partition(|(key, _)| OPTIONS.contains(&key.as_str()));
        let warnings = misspelt.keys().filter_map(|key| keys::misspelling(key));
        Ok((
            self.parse(pod, &known).map_err(waiting)?,
            warnings.collect(),
        ))
    }

    /// A source's `userAnnotations` are immutable, so invalid ones are denied.
    fn options_from_source(&self, pod: &PodFacts) -> Result<CertificateOptions, Unsigned> {
        let annotations = &self.request.annotations;
        let options = self.parse(pod, annotations).map_err(|fault| {
            Unsigned::Denied(Notice::new(Reason::InvalidUnverifiedUserAnnotations, fault))
        })?;
        // A manifest for 1.34 must not lose its names in silence.
        let left_behind = pod_annotations(pod).find(|(key, _)| OPTIONS.contains(&key.as_str()));
        match left_behind.filter(|_| annotations.is_empty()) {
            Some((key, _)) => Err(waiting(Notice::new(
                Reason::InvalidOption,
                format_args!(
                    "the Pod's annotation {key} counts only on Kubernetes 1.34: move it to the source's userAnnotations"
                ),
            ))),
            None => Ok(options),
        }
    }

    fn parse(
        &self,
        pod: &PodFacts,
        annotations: &Annotations,
    ) -> Result<CertificateOptions, Notice> {
        CertificateOptions::parse(&self.request.class, annotations, |volume| {
            pod.claims.contains_key(volume)
        })
    }
}

fn pod_annotations(pod: &PodFacts) -> impl Iterator<Item = (&String, &String)> {
    pod.projected.iter().flat_map(|it| &it.pod_annotations)
}

fn waiting(cause: Notice) -> Unsigned {
    Unsigned::Open(NotServed::Waiting(cause))
}
