//! Support for Zalando's postgres-operator: caches of its configuration, Pods and clusters.

mod cluster;
pub mod hold;
mod scope;
mod settings;
mod step;

use std::{sync::Arc, time::Duration};

pub use cluster::Cluster;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use keyrail_api::gate::{Kind, Need, references::References};
use keyrail_kube::{CallError, Changes, Key, Mirror, Quota, Staleness, call};
use keyrail_volume::ObjectName;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
    runtime::watcher,
};
use scope::OperatorPod;
use serde_json::{Value, json};
use settings::Settings;
pub use step::{Mark, NeedsStatus, Step, Update};
use tokio::time::timeout;

use crate::{
    subject::{ObjectId, Subject},
    verdict::{Finding, Verdict},
};

const QUOTA: Quota<Cluster> = Quota {
    mib_per_namespace: 16,
    weigh: Cluster::weight,
};
const READ_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, clap::Args)]
pub struct PostgresFlags {
    /// Gate postgres-operator's clusters, by its OperatorConfiguration or ConfigMap of this name
    #[arg(long, env = "KEYRAIL_POSTGRES_OPERATOR", value_name = "NAMESPACE/NAME", value_parser = parse_config_key)]
    postgres_operator: Option<Key>,

    /// That operator's CONTROLLER_ID, if it has one
    #[arg(long, env = "KEYRAIL_POSTGRES_CONTROLLER_ID")]
    postgres_controller_id: Option<String>,
}

fn parse_config_key(typed: &str) -> Result<Key, &'static str> {
    let names = typed.split_once('/').and_then(|(one, other)| {
        ObjectName::typed(one)
            .ok()
            .zip(ObjectName::typed(other).ok())
    });
    let fix = "write the namespace and name of the operator's configuration, such as default/postgres-operator";
    names
        .map(|(namespace, name)| Key::new(namespace, name))
        .ok_or(fix)
}

pub struct Postgres {
    client: Client,
    config_key: Key,
    controller_id: String,
    /// The OperatorConfiguration, which takes precedence, and the ConfigMap.
    configs: [Mirror<OperatorConfig>; 2],
    operators: Mirror<OperatorPod>,
    pub clusters: Mirror<Cluster>,
}

pub struct OperatorConfig {
    pub id: ObjectId,
    pub settings: Settings,
}

fn resource(kind: &str, plural: &str) -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk("acid.zalan.do", "v1", kind), plural)
}

/// In one namespace, or in all.
pub fn clusters(client: &Client, namespace: Option<&str>) -> Api<DynamicObject> {
    let kind = resource("postgresql", "postgresqls");
    namespace.map_or_else(
        || Api::all_with(client.clone(), &kind),
        |it| Api::namespaced_with(client.clone(), it, &kind),
    )
}

pub async fn patch(client: &Client, cluster: &ObjectId, patch: Value) -> Result<(), CallError> {
    let api = clusters(client, Some(&cluster.namespace));
    call(api.patch_metadata(&cluster.name, &PatchParams::default(), &Patch::Merge(patch)))
        .await
        .map(drop)
}

async fn read_with_timeout<T>(
    read: impl Future<Output = Result<T, CallError>>,
) -> Result<T, CallError> {
    let late = |_| {
        Err(CallError::Unreachable(format!(
            "no answer in {READ_TIMEOUT:?}"
        )))
    };
    timeout(READ_TIMEOUT, read).await.unwrap_or_else(late)
}

pub fn cluster(object: DynamicObject) -> Cluster {
    Cluster::new(Subject::new(
        "acid.zalan.do/v1",
        "postgresql",
        &object.namespace().unwrap_or_default(),
        json!(object),
    ))
}

impl Postgres {
    pub fn start(client: &Client, flags: &PostgresFlags) -> Option<Self> {
        let config_key = flags.postgres_operator.clone()?;
        let configs = [
            resource("OperatorConfiguration", "operatorconfigurations"),
            ApiResource::erase::<ConfigMap>(&()),
        ];
        let configs = configs.map(|kind| {
            let api = Api::namespaced_with(client.clone(), &config_key.namespace, &kind);
            let namespace = config_key.namespace.clone();
            let by_name =
                watcher::Config::default().fields(&format!("metadata.name={}", config_key.name));
            Mirror::start(
                format!("{} {config_key}", kind.kind),
                api,
                by_name,
                move |object: DynamicObject| {
                    let Subject { id, object, .. } =
                        Subject::new(&kind.api_version, &kind.kind, &namespace, json!(object));
                    Some(OperatorConfig {
                        settings: Settings::read(&object, &namespace),
                        id,
                    })
                },
            )
        });
        let pods = Api::namespaced(client.clone(), &config_key.namespace);
        let name = config_key.name.clone();
        let operator = move |pod| OperatorPod::of(pod, &name);
        let operators = Mirror::start(
            "postgres-operator's Pods",
            pods,
            watcher::Config::default(),
            operator,
        );
        let all = clusters(client, None);
        Some(Self {
            client: client.clone(),
            config_key,
            controller_id: flags
                .postgres_controller_id
                .as_deref()
                .unwrap_or_default()
                .trim()
                .to_owned(),
            configs,
            operators,
            clusters: Mirror::with_quota(
                "postgresqls",
                all,
                watcher::Config::default(),
                QUOTA,
                |object| Some(cluster(object)),
            ),
        })
    }

    pub fn changes(&self) -> impl Iterator<Item = Changes> {
        self.configs
            .iter()
            .map(Mirror::changes)
            .chain([self.operators.changes(), self.clusters.changes()])
    }

    pub fn configuration(&self) -> Result<Option<Arc<OperatorConfig>>, Staleness> {
        let cached = |config: &Mirror<_>| match (config.get(&self.config_key), config.staleness()) {
            // The operator reads it only when it starts, so the last one seen is as good as any.
            (Some(configuration), _) => Some(Ok(configuration)),
            (None, staleness) => staleness.map(Err),
        };
        self.configs.iter().find_map(cached).transpose()
    }

    /// A warning, if the operator's configuration is not where the flag says it is.
    pub fn missing_config_warning(&self) -> Option<String> {
        matches!(self.configuration(), Ok(None)).then(|| {
            format!(
                "only the spec is checked, as there is no OperatorConfiguration or ConfigMap {}: \
                 set cluster-gate's KEYRAIL_POSTGRES_OPERATOR to the operator's configuration",
                self.config_key
            )
        })
    }

    /// The label with which a StatefulSet names its cluster.
    pub fn name_label(&self) -> String {
        self.configuration()
            .ok()
            .flatten()
            .map_or(Settings::default().name_label, |it| {
                it.settings.name_label.clone()
            })
    }

    pub fn manages(&self, cluster: &Cluster) -> bool {
        let configuration = self.configuration().ok().flatten();
        let operator = self.operators.values().pop();
        let configured = configuration
            .as_ref()
            .map_or(Some(scope::EVERYWHERE), |it| {
                it.settings.watched_namespace.as_deref()
            });
        let is_watched = scope::watches(operator.as_deref(), configured, &cluster.id.namespace);
        is_watched
            && cluster.controller_id == self.controller_id
            && !cluster.is_deleting
            && !cluster.has_opted_out
    }

    /// Whether the cache of the operator's Pods is current. If not, `manages` may wrongly say no.
    pub fn knows_its_scope(&self) -> bool {
        self.operators.staleness().is_none()
    }

    pub fn update(&self, cluster: &Cluster, step: Step) -> Update {
        let has_finalizers = self
            .configuration()
            .ok()
            .flatten()
            .is_some_and(|it| it.settings.has_finalizers);
        Update {
            finalizers: has_finalizers.then(|| cluster.with_operators_finalizer()),
            ..cluster.update(step)
        }
    }

    pub fn needs_of_backups(&self, cluster: &Cluster) -> Vec<Need> {
        let configuration = self
            .configuration()
            .ok()
            .flatten()
            .filter(|_| cluster.has_logical_backup);
        Vec::from_iter(configuration.and_then(|it| it.settings.of_logical_backups.clone()))
    }

    /// Whether the verdict has a need that the cluster's Pods do not already have. False if the
    /// first Pod cannot be read, and true if there is none.
    pub async fn is_new_to_its_pods(&self, cluster: &Cluster, verdict: &Verdict) -> bool {
        let pods = Api::<Pod>::namespaced(self.client.clone(), &cluster.id.namespace);
        let first = format!("{}-0", cluster.id.name);
        let old = match read_with_timeout(call(pods.get(&first))).await {
            Ok(pod) => References::of(&pod.spec.unwrap_or_default()).needs,
            Err(error) => return error.is_not_found(),
        };
        let covers = |old: &Need, new: &Need| {
            (old.kind, &old.name) == (new.kind, &new.name)
                && (new.key.is_none() || old.key == new.key)
        };
        verdict
            .needs()
            .any(|new| !old.iter().any(|old| covers(old, new)))
    }

    /// What the cluster's StatefulSet needs. The operator's configuration may add needs, so there
    /// is also a finding if it cannot be read.
    pub fn needs(&self, cluster: &Cluster) -> (Vec<Need>, Option<Finding>) {
        match self.configuration() {
            Ok(Some(configuration)) => (cluster.needs(&configuration.settings), None),
            unread => {
                let Key { namespace, name } = self.config_key.clone();
                let needs = vec![Need::new(
                    Kind::ConfigMap,
                    &name,
                    "postgres-operator as its configuration",
                )];
                let unknown = |staleness: Staleness| Finding {
                    kind: Kind::ConfigMap,
                    namespace,
                    name,
                    unmet: staleness.into(),
                    needs,
                };
                (
                    cluster.needs(&Settings::default()),
                    unread.err().map(unknown),
                )
            }
        }
    }

    /// The cluster of a StatefulSet. It is read afresh, because the operator may have seen a change
    /// before we did.
    pub async fn read(&self, set: &ObjectId) -> Result<Option<Arc<Cluster>>, CallError> {
        let Ok(name) = set.name.parse::<ObjectName>() else {
            return Ok(None);
        };
        match read_with_timeout(call(
            clusters(&self.client, Some(&set.namespace)).get(name.as_str()),
        ))
        .await
        {
            Ok(object) => Ok(Some(Arc::new(cluster(object)))),
            Err(error) if error.is_not_found() => Ok(None),
            Err(error) => self
                .clusters
                .get(&Key::new(&set.namespace, name))
                .map(Some)
                .ok_or(error),
        }
    }
}
