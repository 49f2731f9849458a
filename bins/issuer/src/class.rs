//! A SecretClass, parsed into what the issuer acts on.

use keyrail_api::secret_class::{self as api, SecretClass, SecretClassSpec};
use keyrail_issuance::{CertificateDefaults, ClassRules, policy::Policy, selector::Labels};
use keyrail_volume::{Notice, ObjectName, Reason, options::RenewalMode};

use crate::{
    backend::{Backend, Backends, BadClass, auto_tls::AutoTls},
    digest::digest,
};

pub struct Class {
    pub name: ObjectName,
    pub renewal: Option<RenewalMode>,
    pub policy: Policy,
    /// Set if it is to sign cert-manager's requests.
    pub requests: Option<api::CertificateRequests>,
    defaults: CertificateDefaults,
    pub backend: Box<dyn Backend>,
    /// Of its spec, apart from what only adds trust.
    pub digest: String,
}

impl Class {
    pub fn parse(object: SecretClass, backends: &Backends) -> Result<Self, BadClass> {
        let name = object
            .metadata
            .name
            .as_ref()
            .and_then(|name| name.parse().ok())
            .ok_or(BadClass::Unreadable)?;
        let policy = object.spec.effective_policy();
        let policy = policy.map_err(|bad| BadClass::field(bad.field, bad.value, bad.fix))?;
        let backend = backends.build(&name, &object, &policy)?;
        let defaults = object.spec.certificate_defaults();
        Ok(Self {
            name,
            renewal: object.spec.renewal,
            policy,
            requests: object.spec.requests().cloned(),
            defaults,
            backend,
            digest: digest_of(object.spec),
        })
    }

    /// For a workload in a namespace with these labels.
    pub fn rules<'a>(&'a self, namespace_labels: Option<&'a Labels>) -> ClassRules<'a> {
        let capabilities = self.backend.capabilities();
        ClassRules {
            name: &self.name,
            policy: &self.policy,
            namespace_labels,
            names_pod_ips: capabilities.names_pod_ips,
            vouches_for_names: capabilities.vouches_for_names,
            certificates: capabilities.makes_certificates.then_some(self.defaults),
        }
    }

    /// The class's `Ready` condition.
    pub fn health(&self) -> Result<Notice, Notice> {
        let warning = self.backend.health()?;
        Ok(warning.unwrap_or_else(|| Notice::new(Reason::Serving, "the class can serve volumes")))
    }

    /// Its own CA, if it is an autoTls class.
    pub fn ca(&self) -> Option<&AutoTls> {
        self.backend.capabilities().ca
    }
}

fn digest_of(mut spec: SecretClassSpec) -> String {
    if let api::Backend::AutoTls(backend) = &mut spec.backend {
        backend.additional_trust_roots.clear();
    }
    digest(serde_json::to_vec(&spec))
}
