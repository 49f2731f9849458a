//! The caches and clients that every part of a replica shares.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use keyrail_bus::Bus;
use keyrail_kube::event::Recorder;
use keyrail_runtime::Server;
use keyrail_volume::{ObjectName, Reason};
use kube::Client;
use tokio::sync::SetOnce;

use crate::{
    access::SecretAccess,
    audit::Audit,
    backend::Backends,
    certificates_api::CertificatesApi,
    classes::Classes,
    discovery::DiscoveryFlags,
    namespaces::Namespaces,
    pods::Pods,
    rate_limit::{RateLimits, Rates},
    requesters::Requesters,
    signal::Signal,
    watches::Watcher,
};

pub struct Context {
    pub client: Client,
    pub access: SecretAccess,
    pub audit: Audit,
    pub certificates_api: CertificatesApi,
    pub classes: Classes,
    pub namespaces: Arc<Namespaces>,
    pub pods: Arc<Pods>,
    pub backends: Arc<Backends>,
    pub rate_limits: Arc<RateLimits>,
    pub recorder: Recorder,
    pub requesters: OnceLock<Requesters>,
    /// The class of a socket that names none.
    pub spiffe_class: ObjectName,
    /// The component workload-api is installed.
    pub has_workload_api: bool,
    /// The component bundle-endpoint is.
    pub has_bundle_endpoint: bool,
    /// Raised when something changes that a class depends on, beside its own object.
    pub inputs_changed: Signal,
    /// Raised, at a limited rate, when any class may have changed: by its object, its inputs or the
    /// time. Whoever listens must then read again what it has a watch of, which keeps that open.
    pub classes_changed: Signal,
    /// Set once nodes would be notified of a change in a class.
    pub notifications_started: SetOnce<()>,
}

impl Context {
    pub fn start(
        server: &Server,
        bus: &Bus,
        client: Client,
        audit: Audit,
        rates: &Rates,
        access: SecretAccess,
        (spiffe_class, ports): (ObjectName, &DiscoveryFlags),
    ) -> Self {
        let recorder = Recorder::new(&client, crate::COMPONENT);
        keyrail_kube::report_omissions(&server.metrics, recorder.clone());
        let pods = Arc::new(Pods::start(server, client.clone(), spiffe_class.clone()));
        let namespaces = Arc::new(Namespaces::start(server, &client));
        let watcher = Watcher {
            client: client.clone(),
            access: access.clone(),
            changed: Signal::default(),
        };
        let backends = Arc::new(Backends::start(
            server,
            &watcher,
            bus,
            pods.clone(),
            namespaces.clone(),
        ));
        Self {
            classes: Classes::start(server, client.clone(), backends.clone(), namespaces.clone()),
            client,
            access,
            audit,
            certificates_api: CertificatesApi::default(),
            namespaces,
            pods,
            backends,
            rate_limits: Arc::new(RateLimits::new(rates)),
            recorder,
            spiffe_class,
            requesters: OnceLock::new(),
            has_workload_api: ports.is_on(),
            has_bundle_endpoint: ports.bundle_address.is_some(),
            inputs_changed: watcher.changed,
            classes_changed: Signal::default(),
            notifications_started: SetOnce::new(),
        }
    }

    /// Whether a watch of something that a class names has yet to have its first answer.
    fn is_reading_sources(&self) -> bool {
        // Every class is asked, so that all of their watches start together.
        let healths: Vec<_> = self
            .classes
            .usable()
            .iter()
            .map(|class| class.health())
            .collect();
        healths.iter().any(|health| {
            health
                .as_ref()
                .is_err_and(|cause| cause.is(Reason::Starting))
        })
    }

    pub fn is_starting(&self) -> bool {
        let caches = [
            self.classes.loaded(),
            self.namespaces.mirror.loaded(),
            self.pods.loaded(),
        ];
        caches.iter().any(|cache| cache.is_starting())
            || self.backends.search.secrets.is_starting()
            || self.is_reading_sources()
    }

    /// For a replica's start. It polls, because the caches have no one channel to wait on.
    pub async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}
