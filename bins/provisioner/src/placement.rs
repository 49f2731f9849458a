//! Pins a volume to the nodes that have a Secret for it, so that its Pod is not scheduled to another.

use std::time::Duration;

use k8s_openapi::api::core::v1::{
    NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, VolumeNodeAffinity,
};
use keyrail_api::secret_class::{Backend, SecretClass};
use keyrail_bus::{Bus, classes::WhichNodes};
use keyrail_kube::{Key, Mirror};
use keyrail_runtime::Server;
use keyrail_volume::{DRIVER, Notice, options::Options, scope::Scope};
use kube::{Api, Client, core::DeserializeGuard, runtime::watcher};

const PATIENCE: Duration = Duration::from_secs(2);

pub struct Placer {
    bus: Bus,
    /// For each class, whether it is k8sSearch.
    searches: Mirror<bool>,
}

impl Placer {
    pub fn start(server: &Server, client: Client, bus: Bus) -> Self {
        let is_search = |class: DeserializeGuard<SecretClass>| {
            Some(matches!(class.0.ok()?.spec.backend, Backend::K8sSearch(_)))
        };
        let searches = Mirror::start(
            "SecretClasses",
            Api::all(client),
            watcher::Config::default(),
            is_search,
        );
        server.readiness.require(searches.loaded());
        Self { bus, searches }
    }

    /// Only a volume that may be pinned needs the bus. A class that is not there yet may turn out to pin it.
    pub async fn affinity(
        &self,
        options: &Options,
        question: &WhichNodes,
    ) -> Result<Option<VolumeNodeAffinity>, Notice> {
        let may_depend_on_node = options
            .scopes
            .iter()
            .any(|scope| matches!(scope, Scope::Node | Scope::ListenerVolume(_)));
        if !may_depend_on_node
            || self
                .searches
                .get(&Key::global(&options.class))
                .is_some_and(|is_search| !*is_search)
        {
            return Ok(None);
        }
        Ok(self
            .bus
            .ask(question, PATIENCE)
            .await?
            .into_result()?
            .nodes
            .map(|nodes| {
                let among = NodeSelectorRequirement {
                    key: format!("{DRIVER}/node"),
                    operator: "In".to_owned(),
                    values: Some(nodes),
                };
                let term = NodeSelectorTerm {
                    match_expressions: Some(vec![among]),
                    match_fields: None,
                };
                VolumeNodeAffinity {
                    required: Some(NodeSelector {
                        node_selector_terms: vec![term],
                    }),
                }
            }))
    }
}
