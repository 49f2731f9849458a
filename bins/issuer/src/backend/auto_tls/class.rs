//! One autoTls class: which CAs it has, and how long its certificates in use last.

use std::{fmt, sync::Arc, time::Duration};

use keyrail_api::secret_class::{self as api, SecretClass};
use keyrail_issuance::{ClassRules, policy::Policy};
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::ResourceExt;
use tokio::time::Instant;

use super::{
    ca_secret::{CaSecret, Cas},
    caches::Caches,
    kubelet::KubeletSettings,
    published::Published,
    remote::Endpoint,
    settings::Settings,
    spiffe::{Spiffe, jwt_keys},
};
use crate::{backend::fields::BadClass, watches::resource_version};

/// A rotation makes every volume ask at once, and each answer must not look at every Pod.
const CACHE_LIFETIMES_FOR: Duration = Duration::from_secs(5);

pub struct AutoTls {
    pub name: ObjectName,
    pub(super) uid: Option<String>,
    /// The class's resource version.
    pub(super) version: u64,
    policy: Policy,
    pub settings: Settings,
    /// Set if it signs Pod certificates.
    pub kubelets: Option<KubeletSettings>,
    /// It signs cert-manager's requests.
    pub signs_requests: bool,
    /// Set if other clusters may follow its bundle.
    pub published: Option<Published>,
    /// The bundles that it follows.
    pub endpoints: Vec<Endpoint>,
    /// The least time for which a new CA is trusted before it signs.
    pub least_notice: Duration,
    /// Set if it serves the Workload API.
    pub spiffe: Option<Spiffe>,
    pub(super) caches: Arc<Caches>,
}

impl AutoTls {
    pub fn new(
        name: &ObjectName,
        class: &SecretClass,
        spec: &api::AutoTls,
        policy: &Policy,
        caches: Arc<Caches>,
    ) -> Result<Self, BadClass> {
        let settings = Settings::parse(
            spec,
            class.annotations(),
            &class.status.clone().unwrap_or_default(),
        )?;
        let written = class.spec.policy.as_ref();
        let spiffe = |spec| Spiffe::parse(spec, written, jwt_keys::secret(name, &caches.namespace));
        let spiffe: Option<Spiffe> = spec.spiffe.as_deref().map(spiffe).transpose()?;
        let endpoints = Endpoint::all_of(name, spec, &caches.namespace)?;
        let own = spiffe.as_ref().map(|it| &it.domain);
        if let Some(own) =
            own.filter(|own| endpoints.iter().any(|it| it.domain.as_ref() == Some(own)))
        {
            let fix =
                "that is the class's own, so give each cluster another policy.spiffeTrustDomain";
            return Err(BadClass::field("federatedDomains.trustDomain", own, fix));
        }
        let published = class
            .spec
            .published()
            .map(|it| Published::parse(it, &class.spec));
        Ok(Self {
            signs_requests: class.spec.requests().is_some(),
            published: published.transpose()?,
            endpoints,
            name: name.clone(),
            uid: class.uid(),
            version: resource_version(&class.metadata),
            policy: policy.clone(),
            settings,
            kubelets: class
                .spec
                .signer()
                .map(KubeletSettings::parse)
                .transpose()?,
            least_notice: class.spec.least_notice(),
            spiffe,
            caches,
        })
    }

    /// Gives watches that have only just started a moment to get their first answer.
    pub(super) async fn warm_up(&self) {
        let roots = self
            .settings
            .roots
            .iter()
            .map(|root| self.caches.roots.warm_up(root));
        let ca_secret = self.settings.ca_secret();
        let fetched = async |it: &Endpoint| self.caches.fetched.warm_up(&it.store()).await;
        tokio::join!(
            futures::future::join_all(self.endpoints.iter().map(fetched)),
            self.caches.ca_secrets.warm_up(&ca_secret),
            futures::future::join_all(roots)
        );
    }

    /// The CA Secret as its watch shows it, or `None` if it does not exist.
    pub fn ca_secret(&self) -> Result<Option<CaSecret>, Notice> {
        Ok(self
            .caches
            .ca_secrets
            .peek(&self.settings.ca_secret())?
            .map(Arc::unwrap_or_clone))
    }

    pub(super) fn cas(&self) -> Result<Arc<Cas>, Notice> {
        let cas = self
            .ca_secret()?
            .transpose()
            .map_err(|fault| self.waiting_for_ca(fault))?;
        match &cas {
            Some(cas) if !cas.is_empty() => {
                self.note_ca();
                self.check_not_rolled_back(cas)?;
            }
            _ if self.settings.vault.is_some() => return Err(self.no_signer()),
            _ => self.check_not_lost()?,
        }
        cas.ok_or_else(|| {
            self.waiting_for_ca(match self.settings.is_generated {
                true => "it does not exist yet. The issuer creates it; if this lasts, check that its namespace exists",
                false => "it does not exist: create it, or set ca.autoGenerate",
            })
        })
    }

    /// An upper bound on the lifetime of the class's certificates that are in use.
    pub fn longest_in_use(&self) -> Duration {
        let rules = ClassRules {
            name: &self.name,
            policy: &self.policy,
            namespace_labels: None,
            names_pod_ips: true,
            vouches_for_names: true,
            certificates: None,
        };
        let asked = self
            .caches
            .pods
            .longest_lifetime(&rules, &self.caches.namespaces)
            // A request may be deleted while its certificate is in use, and most ask for the longest.
            .filter(|_| !self.signs_requests)
            .unwrap_or(Duration::MAX);
        let of_sockets = self.spiffe.as_ref().map(|it| it.x509_lifetime);
        asked
            .max(of_sockets.unwrap_or_default())
            .max(self.settings.shortest)
            .min(self.settings.rotation_policy.longest_certificate())
            // A Pod may have the ClusterTrustBundle, and no certificate.
            .max(self.least_notice)
    }

    pub(super) fn cached_longest_in_use(&self) -> Duration {
        let mut lifetimes = self.caches.lifetimes.lock();
        lifetimes.retain(|_, (since, _)| since.elapsed() < CACHE_LIFETIMES_FOR);
        lifetimes
            .entry(self.name.clone())
            .or_insert_with(|| (Instant::now(), self.longest_in_use()))
            .1
    }

    pub(super) fn no_signer(&self) -> Notice {
        if self.settings.vault.is_some() {
            return self.upstream().fault.clone().unwrap_or_else(|| {
                self.waiting_for_ca("it lists no valid root of Vault's yet. The issuer writes it; if this lasts, check that its namespace exists")
            });
        }
        let fix = "add a pair 0.ca.crt and 0.ca.key, or set ca.autoGenerate";
        self.waiting_for_ca(format_args!(
            "it holds no CA that is valid and not yet retired: {fix}"
        ))
    }

    fn waiting_for_ca(&self, cause: impl fmt::Display) -> Notice {
        let (name, secret) = (&self.name, self.settings.ca_secret());
        Notice::new(
            Reason::WaitingForCa,
            format_args!("waiting for {secret}, the CA of SecretClass {name}: {cause}"),
        )
    }
}
