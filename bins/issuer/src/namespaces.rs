//! A watch of all namespaces, for policies that select them by label.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use keyrail_issuance::selector::Labels;
use keyrail_kube::{Key, Mirror};
use keyrail_runtime::Server;
use keyrail_volume::{Notice, ObjectName};
use kube::{Api, Client, ResourceExt, core::PartialObjectMeta, runtime::watcher};

use crate::listed::check_listed;

pub struct Entry {
    pub name: ObjectName,
    pub labels: Arc<Labels>,
    pub is_deleting: bool,
}

pub struct Namespaces {
    pub mirror: Mirror<Entry>,
}

impl Namespaces {
    pub fn start(server: &Server, client: &Client) -> Self {
        let keep = |namespace: PartialObjectMeta<Namespace>| {
            Some(Entry {
                name: namespace.name_any().parse().ok()?,
                is_deleting: namespace.metadata.deletion_timestamp.is_some(),
                labels: Arc::new(namespace.metadata.labels.unwrap_or_default()),
            })
        };
        let all = Api::all(client.clone());
        let mirror = Mirror::start("Namespaces", all, watcher::Config::default(), keep);
        server.readiness.require(mirror.loaded());
        Self { mirror }
    }

    /// `None` if the watch has not shown the namespace.
    pub fn labels(&self, name: &str) -> Option<Arc<Labels>> {
        Some(self.mirror.get(&Key::global(name))?.labels.clone())
    }

    pub fn check_loaded(&self) -> Result<(), Notice> {
        check_listed(self.mirror.loaded(), "namespaces")
    }
}
