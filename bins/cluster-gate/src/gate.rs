//! The caches and clients that the webhooks and the controller share.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use keyrail_api::gate::{CreationGate, CreationGateStatus};
use keyrail_bus::Bus;
use keyrail_kube::{Key, Mirror, event::Recorder};
use keyrail_runtime::Server;
use kube::{Api, Client, Resource, ResourceExt, core::DeserializeGuard, runtime::watcher};

use crate::{
    configurations::Configurations,
    inventory::Inventory,
    jobs::Writer,
    metrics::GateMetrics,
    outbox::Outbox,
    policy::{BadPolicy, GatePolicy, Labels},
    postgres::{Postgres, PostgresFlags},
    subject::Subject,
    tokens::AcceptedTokens,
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
    pub webhook_port: u16,
    pub inventory: Inventory,
    pub policies: Mirror<PolicyEntry>,
    pub namespaces: Mirror<Labels>,
    pub postgres: Option<Postgres>,
    pub configurations: Configurations,
    pub tokens: AcceptedTokens,
    pub writer: Writer,
    pub outbox: Outbox,
    pub metrics: GateMetrics,
}

/// A cached CreationGate, valid or not.
pub struct PolicyEntry {
    pub name: String,
    pub generation: i64,
    pub resource_version: String,
    pub status: CreationGateStatus,
    pub policy: Result<Arc<GatePolicy>, BadPolicy>,
}

impl PolicyEntry {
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
                .and_then(GatePolicy::parse)
                .map(Arc::new),
        }
    }
}

impl Gate {
    pub fn start(
        server: &Server,
        client: Client,
        recorder: Recorder,
        bus: Bus,
        flags: GateFlags,
        webhook_port: u16,
    ) -> Self {
        let all = watcher::Config::default;
        let policies = Mirror::start("CreationGates", Api::all(client.clone()), all(), |gate| {
            Some(PolicyEntry::new(gate))
        });
        let labels = |namespace: Namespace| Some(namespace.metadata.labels.unwrap_or_default());
        let namespaces = Mirror::start("Namespaces", Api::all(client.clone()), all(), labels);
        // Readiness does not wait for the inventory or the bus. If they are down, the webhooks must
        // still be called, so that they can report it.
        server.readiness.require(policies.loaded());
        server.readiness.require(namespaces.loaded());
        Self {
            namespace: server.namespace.clone(),
            inventory: Inventory::start(&client, bus),
            policies,
            namespaces,
            postgres: Postgres::start(&client, &flags.postgres),
            configurations: Configurations::watch(server, &client),
            tokens: AcceptedTokens::default(),
            writer: Writer::new(client.clone(), recorder),
            outbox: Outbox::default(),
            metrics: GateMetrics::new(&server.metrics, flags.names_in_metrics),
            flags,
            webhook_port,
            client,
        }
    }

    /// The namespaces in which nothing is ever gated.
    pub fn exempt(&self) -> [&str; 2] {
        ["kube-system", &self.namespace]
    }

    /// The valid policies, sorted by name.
    pub fn usable(&self) -> Vec<Arc<GatePolicy>> {
        let mut usable: Vec<_> = self
            .policies
            .values()
            .iter()
            .filter_map(|entry| entry.policy.clone().ok())
            .collect();
        usable.sort_by(|one, other| one.name.cmp(&other.name));
        usable
    }

    /// The policies that cover `subject`. Our cache of namespaces may lag behind the API server, so
    /// `webhook_policy` is taken to cover the namespace whatever the cache says.
    pub fn covering(
        &self,
        subject: &Subject,
        webhook_policy: Option<&str>,
    ) -> Vec<Arc<GatePolicy>> {
        let labels = self.namespaces.get(&Key::global(&subject.id.namespace));
        let mut policies = self.usable();
        policies.retain(|policy| {
            let is_here = labels
                .as_ref()
                .is_some_and(|labels| policy.covers_namespace(labels));
            policy.covers_object(subject) && (is_here || webhook_policy == Some(&policy.name))
        });
        policies
    }
}
