//! A watch of all classes.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::core::v1::ObjectReference;
use keyrail_api::{
    class_catalog::ClassSummary,
    secret_class::{DEFAULT_CLASS, SecretClass, SecretClassStatus},
};
use keyrail_bus::Bus;
use keyrail_kube::{Changes, Key, Mirror};
use keyrail_messages::reports::ConversionState;
use keyrail_runtime::{Check, Server};
use keyrail_volume::{Detail, Notice, ObjectName, Reason, keys};
use kube::{Api, Client, Resource, ResourceExt, core::DeserializeGuard, runtime::watcher};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{
    backend::{Backends, BadClass},
    class::Class,
    namespaces::Namespaces,
};

const REPORTS_LAST: Duration = Duration::from_secs(20);

pub struct Entry {
    pub name: String,
    pub reference: ObjectReference,
    pub generation: Option<i64>,
    pub backend: Option<&'static str>,
    /// Its spec enables `podCertificates`, even if the class is invalid.
    pub is_signer: bool,
    pub status: SecretClassStatus,
    pub summary: Option<ClassSummary>,
    pub class: Result<Arc<Class>, Notice>,
    /// The whole object, which is kept only for the default class.
    pub object: Option<Box<SecretClass>>,
}

impl Entry {
    fn new(object: DeserializeGuard<SecretClass>, backends: &Backends) -> Self {
        let reference = object.object_ref(&());
        let (name, generation, readable) =
            (object.name_any(), object.meta().generation, object.0.ok());
        let backend = readable.as_ref().map(|class| class.spec.backend.name());
        let is_signer = readable
            .as_ref()
            .is_some_and(|class| class.spec.signer().is_some());
        let status = readable
            .as_ref()
            .and_then(|class| class.status.clone())
            .unwrap_or_default();
        let summary = readable.as_ref().map(ClassSummary::from);
        let object = readable
            .as_ref()
            .filter(|_| name == DEFAULT_CLASS)
            .cloned()
            .map(Box::new);
        let class = readable
            .ok_or(BadClass::Unreadable)
            .and_then(|class| Class::parse(class, backends))
            .map(Arc::new)
            .map_err(|fault| {
                Notice::new(
                    Reason::InvalidClass,
                    format_args!("SecretClass {name} cannot be used: {fault}"),
                )
            });
        Self {
            name,
            reference,
            generation,
            backend,
            is_signer,
            status,
            summary,
            class,
            object,
        }
    }
}

pub struct Classes {
    mirror: Mirror<Entry>,
    namespaces: Arc<Namespaces>,
    /// Classes that are stored in an old version can be listed only through the webhook.
    conversion: Mutex<Option<ConversionState>>,
}

impl Classes {
    pub fn start(
        server: &Server,
        client: Client,
        backends: Arc<Backends>,
        namespaces: Arc<Namespaces>,
    ) -> Self {
        let mirror = Mirror::start(
            "SecretClasses",
            Api::all(client),
            watcher::Config::default(),
            move |class| Some(Entry::new(class, &backends)),
        );
        server.readiness.require(mirror.loaded());
        Self {
            mirror,
            namespaces,
            conversion: Mutex::default(),
        }
    }

    pub fn get(&self, name: &ObjectName) -> Result<Arc<Class>, Notice> {
        let entry = self.mirror.get(&Key::global(name));
        entry.ok_or_else(|| self.why_absent(name))?.class.clone()
    }

    /// The class, if `namespace` may use it.
    pub fn get_for(&self, name: &ObjectName, namespace: &ObjectName) -> Result<Arc<Class>, Notice> {
        let class = self.get(name)?;
        if class.policy.namespaces.selector().is_some() {
            self.namespaces.check_loaded()?;
        }
        let labels = self.namespaces.labels(namespace.as_str());
        let admitted = class.policy.admit(name, namespace, labels.as_deref());
        admitted.map_err(|unlisted| unlisted.notice(name).with(Detail::NamespaceNotAdmitted))?;
        Ok(class)
    }

    pub fn entry(&self, name: &str) -> Option<Arc<Entry>> {
        self.mirror.get(&Key::global(name))
    }

    pub fn default_class(&self) -> Option<Arc<Entry>> {
        self.entry(DEFAULT_CLASS)
    }

    pub fn loaded(&self) -> &Check {
        self.mirror.loaded()
    }

    pub async fn until_loaded(&self) {
        self.mirror.until_loaded().await;
    }

    pub fn is_loaded(&self) -> bool {
        self.mirror.loaded().cause().is_none()
    }

    pub fn is_current(&self) -> bool {
        self.mirror.staleness().is_none()
    }

    fn why_absent(&self, name: &ObjectName) -> Notice {
        let Some(cause) = self.mirror.loaded().cause() else {
            let fix = "name one from `kubectl keyrail classes`, or have an administrator create it";
            let cause = format_args!(
                "option {} is \"{name}\", and no such SecretClass exists: {fix}",
                keys::CLASS
            );
            return Notice::new(Reason::WaitingForClass, cause).with(Detail::NoSuchClass);
        };
        let advice = match &*self.conversion.lock() {
            None => ". No conversion-webhook reports on the bus: check its Pod".to_owned(),
            Some(ConversionState {
                trouble: Some(trouble),
                ..
            }) => format!(". conversion-webhook says that {trouble}"),
            Some(_) => String::new(),
        };
        let cause = format_args!("the issuer has not listed SecretClasses yet ({cause}){advice}");
        Notice::new(Reason::WaitingForClass, cause)
    }

    pub async fn follow_webhook(&self, bus: &Bus) {
        let Ok(mut reports) = bus.reports().await else {
            return;
        };
        while let Some(report) = timeout(REPORTS_LAST, reports.next())
            .await
            .map_or(Some(None), |report| report.map(Some))
        {
            if std::mem::replace(&mut *self.conversion.lock(), report.clone()) != report {
                tracing::info!(?report, "conversion-webhook's state changed");
            }
        }
    }

    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.mirror.values()
    }

    pub fn usable(&self) -> Vec<Arc<Class>> {
        self.entries()
            .iter()
            .filter_map(|entry| entry.class.clone().ok())
            .collect()
    }

    pub fn changes(&self) -> Changes {
        self.mirror.changes()
    }
}
