//! Zalando's postgres-operator: watches of its configuration and its clusters.

mod cluster;
mod settings;

use std::{sync::Arc, time::Duration};

pub use cluster::{Cluster, NEVER_RAN};
use k8s_openapi::api::core::v1::ConfigMap;
use keyrail_api::gate::{Kind, Need};
use keyrail_kube::{CallError, Changes, Doubt, Key, Mirror, call};
use keyrail_volume::ObjectName;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::watcher,
};
use serde_json::json;
use settings::Settings;
use tokio::time::timeout;

use crate::{
    subject::{About, Subject},
    verdict::Finding,
};

const READING_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, clap::Args)]
pub struct PostgresFlags {
    /// Gate postgres-operator's clusters, by its OperatorConfiguration or ConfigMap of this name
    #[arg(long, env = "KEYRAIL_POSTGRES_OPERATOR", value_name = "NAMESPACE/NAME", value_parser = place)]
    postgres_operator: Option<Key>,

    /// That operator's CONTROLLER_ID, if it has one
    #[arg(long, env = "KEYRAIL_POSTGRES_CONTROLLER_ID")]
    postgres_controller_id: Option<String>,
}

fn place(typed: &str) -> Result<Key, &'static str> {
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
    place: Key,
    controller_id: String,
    /// The OperatorConfiguration, which takes precedence, and the ConfigMap.
    forms: [Mirror<Configuration>; 2],
    pub clusters: Mirror<Cluster>,
}

pub struct Configuration {
    pub about: About,
    pub settings: Settings,
}

fn resource(kind: &str, plural: &str) -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk("acid.zalan.do", "v1", kind), plural)
}

pub fn clusters(client: &Client, namespace: &str) -> Api<DynamicObject> {
    Api::namespaced_with(
        client.clone(),
        namespace,
        &resource("postgresql", "postgresqls"),
    )
}

fn cluster(object: DynamicObject) -> Cluster {
    Cluster::new(Subject::new(
        "acid.zalan.do/v1",
        "postgresql",
        &object.namespace().unwrap_or_default(),
        json!(object),
    ))
}

impl Postgres {
    pub fn start(client: &Client, flags: &PostgresFlags) -> Option<Self> {
        let place = flags.postgres_operator.clone()?;
        let forms = [
            resource("OperatorConfiguration", "operatorconfigurations"),
            ApiResource::erase::<ConfigMap>(&()),
        ];
        let forms = forms.map(|form| {
            let (api, namespace) = (
                Api::namespaced_with(client.clone(), &place.namespace, &form),
                place.namespace.clone(),
            );
            let by_name =
                watcher::Config::default().fields(&format!("metadata.name={}", place.name));
            Mirror::start(
                format!("{} {place}", form.kind),
                api,
                by_name,
                move |object: DynamicObject| {
                    let Subject { about, object, .. } =
                        Subject::new(&form.api_version, &form.kind, &namespace, json!(object));
                    Some(Configuration {
                        settings: Settings::read(&object, &namespace),
                        about,
                    })
                },
            )
        });
        let all = Api::all_with(client.clone(), &resource("postgresql", "postgresqls"));
        Some(Self {
            client: client.clone(),
            place,
            controller_id: flags
                .postgres_controller_id
                .as_deref()
                .unwrap_or_default()
                .trim()
                .to_owned(),
            forms,
            clusters: Mirror::start("postgresqls", all, watcher::Config::default(), |object| {
                Some(cluster(object))
            }),
        })
    }

    pub fn changes(&self) -> impl Iterator<Item = Changes> {
        self.forms
            .iter()
            .map(Mirror::changes)
            .chain([self.clusters.changes()])
    }

    pub fn configuration(&self) -> Result<Option<Arc<Configuration>>, Doubt> {
        let of_form = |form: &Mirror<_>| match (form.get(&self.place), form.doubt()) {
            // The operator reads it only when it starts, so the last one seen is as good as any.
            (Some(configuration), _) => Some(Ok(configuration)),
            (None, doubt) => doubt.map(Err),
        };
        self.forms.iter().find_map(of_form).transpose()
    }

    /// What to say when the operator's configuration is not where we were told.
    pub fn unconfigured(&self) -> Option<String> {
        matches!(self.configuration(), Ok(None)).then(|| {
            format!(
                "only the spec is checked, as there is no OperatorConfiguration or ConfigMap {}: \
                 set cluster-gate's KEYRAIL_POSTGRES_OPERATOR to the operator's configuration",
                self.place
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
        cluster.controller_id == self.controller_id && !cluster.is_deleting
    }

    /// What the cluster needs, and a finding if the configuration, which may ask for more, cannot be read.
    pub fn needs(&self, cluster: &Cluster) -> (Vec<Need>, Option<Finding>) {
        match self.configuration() {
            Ok(Some(configuration)) => (cluster.needs(&configuration.settings), None),
            unread => {
                let Key { namespace, name } = self.place.clone();
                let needs = vec![Need::new(
                    Kind::ConfigMap,
                    &name,
                    "postgres-operator as its configuration",
                )];
                let unknown = |doubt: Doubt| Finding {
                    kind: Kind::ConfigMap,
                    namespace,
                    name,
                    lack: doubt.into(),
                    needs,
                };
                (
                    cluster.needs(&Settings::default()),
                    unread.err().map(unknown),
                )
            }
        }
    }

    /// The cluster of a StatefulSet. It is read afresh, because the operator may have seen a change before we did.
    pub async fn read(&self, set: &About) -> Result<Option<Arc<Cluster>>, CallError> {
        let Ok(name) = set.name.parse::<ObjectName>() else {
            return Ok(None);
        };
        let read = timeout(
            READING_TIME,
            call(clusters(&self.client, &set.namespace).get(name.as_str())),
        )
        .await;
        match read.unwrap_or_else(|_| {
            Err(CallError::Unreachable(format!(
                "no answer in {READING_TIME:?}"
            )))
        }) {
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
