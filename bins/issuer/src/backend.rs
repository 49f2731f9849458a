//! Where content comes from. Each question about a class goes to its backend here.

pub mod auto_tls;
pub mod cert_manager;
pub mod kerberos;
pub mod search;
mod stored_files;

use std::sync::Arc;

use keyrail_api::pod::PodFacts;
use keyrail_bus::{
    Bus,
    issue::{Content, Verdict},
};
use keyrail_runtime::Server;
use keyrail_volume::{
    File, Notice, ObjectName,
    options::{Options, Output},
};
use kube::Client;

use self::{auto_tls::Signer, cert_manager::Certificates, kerberos::Keytabs, search::Searcher};
use crate::{
    class::{Backend, Class},
    order::Order,
    pods::Pods,
};

pub struct Backends {
    pub signer: Signer,
    pub searcher: Searcher,
    pub certificates: Certificates,
    keytabs: Keytabs,
}

impl Backends {
    pub fn start(server: &Server, client: &Client, bus: &Bus, pods: Arc<Pods>) -> Self {
        Self {
            signer: Signer::new(client, pods),
            searcher: Searcher::start(server, client),
            certificates: Certificates::new(client),
            keytabs: Keytabs::new(client, bus.clone()),
        }
    }

    pub async fn fulfil(&self, order: Order<'_>) -> Result<Content, Verdict> {
        match &order.class.backend {
            Backend::AutoTls(settings) => self.signer.issue(settings, order).await,
            Backend::Search(settings) => self.searcher.deliver(settings, order).await,
            Backend::CertManager(settings) => self.certificates.deliver(settings, order).await,
            Backend::Kerberos(settings) => self.keytabs.deliver(settings, order).await,
        }
    }

    /// Whether the class can serve volumes at all, from what is in memory.
    pub fn health(&self, class: &Class) -> Result<Notice, Notice> {
        let warning = match &class.backend {
            Backend::AutoTls(settings) => self.signer.health(class, settings)?,
            Backend::Search(_) => None,
            Backend::CertManager(_) => self.certificates.health().map(|()| None)?,
            Backend::Kerberos(settings) => self.keytabs.health(settings).map(|()| None)?,
        };
        Ok(warning.unwrap_or_else(|| Notice::new("Serving", "the class can serve volumes")))
    }

    /// Changes when what the class gives to all of its volumes does.
    pub fn fingerprint(&self, class: &Class) -> String {
        match &class.backend {
            Backend::AutoTls(settings) => self.signer.fingerprint(class, settings),
            Backend::Search(_) | Backend::CertManager(_) | Backend::Kerberos(_) => String::new(),
        }
    }

    /// What a TrustStore in `namespace` holds.
    pub fn trust(
        &self,
        class: &Class,
        namespace: &ObjectName,
        output: &Output,
    ) -> Result<Vec<File>, Notice> {
        match &class.backend {
            Backend::AutoTls(settings) => self.signer.trust_files(class, settings, output),
            Backend::Search(settings) => self
                .searcher
                .trust_files(class, settings, namespace, output),
            Backend::CertManager(_) | Backend::Kerberos(_) => Err(Notice::new(
                "InvalidClass",
                format_args!(
                    "SecretClass {} has no trust to give: name an autoTls or k8sSearch class",
                    class.name
                ),
            )),
        }
    }

    /// The nodes on which the volume could be mounted, or `None` for all.
    pub async fn nodes(
        &self,
        class: &Class,
        pod: &PodFacts,
        options: &Options,
    ) -> Result<Option<Vec<String>>, Notice> {
        match &class.backend {
            Backend::Search(settings) => self.searcher.nodes(settings, pod, options).await,
            _ => Ok(None),
        }
    }

    pub fn close_unused_watches(&self) {
        self.signer.close_unused_watches();
        self.searcher.trust.close_unused();
        self.keytabs.secrets.close_unused();
    }
}
