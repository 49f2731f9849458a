//! What every instance knows.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use keyrail_api::gate::{CreationGate, CreationGateStatus};
use keyrail_bus::Bus;
use keyrail_kube::{Key, Mirror};
use keyrail_runtime::Server;
use kube::{Api, Client, Resource, ResourceExt, core::DeserializeGuard, runtime::watcher};

use crate::{
    inventory::Inventory,
    jobs::Writer,
    metrics::GateMetrics,
    outbox::Outbox,
    policy::{BadPolicy, Labels, Policy},
    postgres::{Postgres, PostgresFlags},
    subject::Subject,
};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Gate")]
pub struct GateFlags {
    /// Have the API server refuse Pods in labelled namespaces while no cluster-gate answers
    #[arg(long, env = "KEYRAIL_DENY_WHEN_UNAVAILABLE")]
    pub deny_when_unavailable: bool,

    /// Put the names of missing objects and keys in metrics, which any Pod can read
    #[arg(long, env = "KEYRAIL_NAMES_IN_METRICS")]
    names_in_metrics: bool,

    #[command(flatten)]
    postgres: PostgresFlags,
}

pub struct Gate {
    pub client: Client,
    pub namespace: String,
    pub flags: GateFlags,
    pub inventory: Inventory,
    pub policies: Mirror<Entry>,
    pub namespaces: Mirror<Labels>,
    pub postgres: Option<Postgres>,
    pub writer: Writer,
    pub outbox: Outbox,
    pub metrics: GateMetrics,
}

/// A CreationGate, which may be one that cannot be used.
pub struct Entry {
    pub name: String,
    pub generation: i64,
    pub resource_version: String,
    pub status: CreationGateStatus,
    pub policy: Result<Arc<Policy>, BadPolicy>,
}

impl Entry {
    fn new(object: DeserializeGuard<CreationGate>) -> Self {
        Self {
            name: object.name_any(),
            generation: object.meta().generation.unwrap_or_default(),
            resource_version: object.resource_version().unwrap_or_default(),
            status: object
                .0
                .as_ref()
                .ok()
                .and_then(|gate| gate.status.clone())
                .unwrap_or_default(),
            policy: object
                .0
                .map_err(|_| BadPolicy::unreadable())
                .and_then(Policy::parse)
                .map(Arc::new),
        }
    }
}

impl Gate {
    pub fn start(server: &Server, client: Client, bus: Bus, flags: GateFlags) -> Self {
        let all = watcher::Config::default;
        let policies = Mirror::start("CreationGates", Api::all(client.clone()), all(), |gate| {
            Some(Entry::new(gate))
        });
        let labels = |namespace: Namespace| Some(namespace.metadata.labels.unwrap_or_default());
        let namespaces = Mirror::start("Namespaces", Api::all(client.clone()), all(), labels);
        // Not the inventory or the bus: an instance that cannot read them must still be called, to say so.
        server.readiness.require(policies.loaded());
        server.readiness.require(namespaces.loaded());
        Self {
            namespace: server.namespace.clone(),
            inventory: Inventory::start(&client, bus),
            policies,
            namespaces,
            postgres: Postgres::start(&client, &flags.postgres),
            writer: Writer::new(client.clone()),
            outbox: Outbox::default(),
            metrics: GateMetrics::new(&server.metrics, flags.names_in_metrics),
            flags,
            client,
        }
    }

    /// The namespaces in which nothing is ever gated.
    pub fn exempt(&self) -> [&str; 2] {
        ["kube-system", &self.namespace]
    }

    /// The policies that can be used, by name.
    pub fn usable(&self) -> Vec<Arc<Policy>> {
        let mut usable: Vec<_> = self
            .policies
            .values()
            .iter()
            .filter_map(|entry| entry.policy.clone().ok())
            .collect();
        usable.sort_by(|one, other| one.name.cmp(&other.name));
        usable
    }

    /// The policies that cover `subject`. The API server may know of a namespace before we do, so
    /// the one that it `called_for` is among them in any case.
    pub fn covering(&self, subject: &Subject, called_for: Option<&str>) -> Vec<Arc<Policy>> {
        let labels = self.namespaces.get(&Key::global(&subject.about.namespace));
        let mut policies = self.usable();
        policies.retain(|policy| {
            let is_here = labels
                .as_ref()
                .is_some_and(|labels| policy.covers_namespace(labels));
            policy.covers_object(subject) && (is_here || called_for == Some(&policy.name))
        });
        policies
    }
}
