//! The ways to make a volume's content. Each class has one value that implements [`Backend`].

pub mod auto_tls;
pub mod cert_manager;
mod fields;
mod interface;
pub mod kerberos;
mod material;
mod order;
pub mod search;
mod stored_files;

use std::sync::Arc;

use keyrail_api::secret_class::{Backend as Spec, SecretClass};
use keyrail_bus::Bus;
use keyrail_issuance::policy::Policy;
use keyrail_runtime::Server;
use keyrail_volume::ObjectName;
use tokio::time::Instant;

use self::{auto_tls::AutoTls, cert_manager::CertManager, kerberos::Kerberos, search::Search};
pub use self::{
    auto_tls::status::CaStatus,
    fields::BadClass,
    interface::Backend,
    material::{Material, Token},
    order::{NotServed, Order, Outcome},
    stored_files::Files,
};
use crate::{namespaces::Namespaces, pods::Pods, watches::Watcher};

/// The watches and caches that all classes of one kind of backend share.
pub struct Backends {
    pub auto_tls: Arc<auto_tls::Caches>,
    kerberos: Arc<kerberos::Keytabs>,
    pub search: Arc<search::Caches>,
    pub cert_manager: Arc<cert_manager::Certificates>,
}

impl Backends {
    pub fn start(
        server: &Server,
        watcher: &Watcher,
        bus: &Bus,
        pods: Arc<Pods>,
        namespaces: Arc<Namespaces>,
    ) -> Self {
        Self {
            auto_tls: Arc::new(auto_tls::Caches::new(
                watcher,
                &server.namespace,
                pods,
                namespaces,
            )),
            kerberos: Arc::new(kerberos::Keytabs::new(
                watcher,
                bus.clone(),
                &server.namespace,
            )),
            search: Arc::new(search::Caches::start(server, watcher)),
            cert_manager: Arc::new(cert_manager::Certificates::new(
                &watcher.client,
                &watcher.access,
            )),
        }
    }

    /// The backend of a class. This is the only place that lists them all.
    pub fn build(
        &self,
        name: &ObjectName,
        class: &SecretClass,
        policy: &Policy,
    ) -> Result<Box<dyn Backend>, BadClass> {
        Ok(match &class.spec.backend {
            Spec::AutoTls(spec) => Box::new(AutoTls::new(
                name,
                class,
                spec,
                policy,
                self.auto_tls.clone(),
            )?),
            Spec::K8sSearch(spec) => Box::new(Search::new(name, spec, self.search.clone())?),
            Spec::CertManager(spec) => Box::new(CertManager::new(spec, self.cert_manager.clone())?),
            Spec::KerberosKeytab(spec) => {
                Box::new(Kerberos::new(spec, policy, self.kerberos.clone())?)
            }
        })
    }

    pub fn close_unused_watches(&self, since: Instant) {
        self.auto_tls.close_unused(since);
        self.search.trust.close_unused(since);
        self.kerberos.secrets.close_unused(since);
    }
}
