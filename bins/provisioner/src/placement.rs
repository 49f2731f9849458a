//! Pins a volume to the nodes that have a Secret for it, so that its Pod is not scheduled to
//! another.

use std::time::Duration;

use k8s_openapi::api::core::v1::{
    NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, VolumeNodeAffinity,
};
use keyrail_api::secret_class::{Backend, SecretClass};
use keyrail_bus::Bus;
use keyrail_kube::{Key, Mirror};
use keyrail_messages::classes::WhichNodes;
use keyrail_runtime::Server;
use keyrail_volume::{DRIVER, Notice, options::Options, scope::Scope};
use kube::{Api, Client, core::DeserializeGuard, runtime::watcher};

const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Placer {
    bus: Bus,
    /// For each class, whether its volumes can go to any node.
    is_portable: Mirror<bool>,
}

impl Placer {
    pub fn start(server: &Server, client: Client, bus: Bus) -> Self {
        let project =
            |class: DeserializeGuard<SecretClass>| Some(is_portable(&class.0.ok()?.spec.backend));
        let is_portable = Mirror::start(
            "SecretClasses",
            Api::all(client),
            watcher::Config::default(),
            project,
        );
        server.readiness.require(is_portable.loaded());
        Self { bus, is_portable }
    }

    /// The node affinity for a volume, if it needs one. The issuer is asked only if a scope depends
    /// on the node, and the class is not known to be portable.
    pub async fn affinity(
        &self,
        options: &Options,
        request: &WhichNodes,
    ) -> Result<Option<VolumeNodeAffinity>, Notice> {
        let may_depend_on_node = options
            .scopes
            .iter()
            .any(|scope| matches!(scope, Scope::Node | Scope::ListenerVolume(_)));
        if !may_depend_on_node
            || self
                .is_portable
                .get(&Key::global(&options.class))
                .is_some_and(|it| *it)
        {
            return Ok(None);
        }
        Ok(self
            .bus
            .ask(request, TIMEOUT)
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

/// These serve any node, so their claims are bound even while the issuer is down. For every other
/// backend the issuer is asked, which is always right.
fn is_portable(backend: &Backend) -> bool {
    matches!(
        backend,
        Backend::AutoTls(_) | Backend::CertManager(_) | Backend::KerberosKeytab(_)
    )
}
