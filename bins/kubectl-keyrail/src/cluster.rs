//! The cluster of the user's kubeconfig, and Keyrail's own Pods in it.

use std::{fmt, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::{NamespaceResourceScope, api::core::v1::Pod};
use keyrail_kube::{CallError, Item, Reader};
use keyrail_volume::{ObjectName, duration};
use kube::{
    Api, Client, Config, Resource, ResourceExt,
    api::ListParams,
    config::{KubeConfigOptions, Kubeconfig},
    core::Request,
};
use serde::de::DeserializeOwned;

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct KubeFlags {
    /// The Pod's namespace [default: the context's]
    #[arg(short, long, global = true, value_parser = ObjectName::typed)]
    namespace: Option<ObjectName>,
    /// The kubeconfig file [default: $KUBECONFIG, else ~/.kube/config]
    #[arg(long, global = true)]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig cluster to use
    #[arg(long, global = true)]
    cluster: Option<String>,
    /// The kubeconfig user to use
    #[arg(long, global = true)]
    user: Option<String>,
    /// A user to impersonate
    #[arg(long = "as", global = true)]
    as_user: Option<String>,
    /// A group to impersonate
    #[arg(long, global = true)]
    as_group: Vec<String>,
    /// How long to wait for each request
    #[arg(long, global = true, default_value = "15s", value_parser = duration::parse)]
    request_timeout: Duration,
    /// The namespace that Keyrail is installed in
    #[arg(long, global = true, env = "KEYRAIL_NAMESPACE", default_value = "keyrail-system", value_parser = ObjectName::typed)]
    keyrail_namespace: ObjectName,
}

pub struct Cluster {
    pub client: Client,
    pub namespace: String,
    pub system: String,
    time_limit: Duration,
}

pub trait Kind: Resource<DynamicType = ()> + Clone + DeserializeOwned + fmt::Debug {}
impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + fmt::Debug> Kind for K {}

impl Cluster {
    pub async fn connect(flags: KubeFlags) -> Result<Self> {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let options = KubeConfigOptions {
            context: flags.context,
            cluster: flags.cluster,
            user: flags.user,
        };
        let file = flags
            .kubeconfig
            .as_ref()
            .map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let mut config = match (file, Config::incluster()) {
            (Err(_), Ok(inside)) if flags.kubeconfig.is_none() => inside,
            (file, _) => {
                Config::from_custom_kubeconfig(
                    file.context("cannot read a kubeconfig: set --kubeconfig")?,
                    &options,
                )
                .await?
            }
        };
        config.auth_info.impersonate = flags.as_user.or(config.auth_info.impersonate);
        config
            .auth_info
            .impersonate_groups
            .get_or_insert_default()
            .extend(flags.as_group);
        // A 503 is an answer here: it is how a Pod says why it is not ready.
        config.default_retry = false;
        let namespace = flags
            .namespace
            .map_or_else(|| config.default_namespace.clone(), |name| name.to_string());
        // To kubectl, zero means no limit.
        let time_limit = Some(flags.request_timeout)
            .filter(|time| !time.is_zero())
            .unwrap_or(duration::DAY);
        Ok(Self {
            client: keyrail_kube::client(config)?,
            namespace,
            system: flags.keyrail_namespace.to_string(),
            time_limit,
        })
    }

    pub async fn call<T>(
        &self,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, CallError> {
        let answer = tokio::time::timeout(self.time_limit, request).await;
        Ok(answer.map_err(|_| {
            CallError::Unreachable("no answer within --request-timeout".to_owned())
        })??)
    }

    pub fn all<K: Kind>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub fn within<K: Kind<Scope = NamespaceResourceScope>>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// `None` also when the kind is not installed.
    pub async fn get<K: Kind>(&self, api: Api<K>, name: &str) -> Result<Option<K>, CallError> {
        match self.call(api.get(name)).await {
            Err(error) if error.is_not_found() => Ok(None),
            found => found.map(Some),
        }
    }

    /// One object that cannot be read is named, and hides no other.
    pub async fn list<K: Kind>(
        &self,
        api: Api<K>,
        params: ListParams,
    ) -> Result<Vec<K>, CallError> {
        let mut objects = Vec::new();
        let add = |Item { identity, object }| match object {
            Ok(object) => objects.push(object),
            Err(cause) => anstream::eprintln!("warning: {identity} is left out, because {cause}"),
        };
        self.call(async { Ok(Reader::new(api).page(&params, add).await) })
            .await??;
        Ok(objects)
    }

    pub async fn pod(&self, name: &ObjectName) -> Result<Pod> {
        let pod = self
            .get(self.within(&self.namespace), name.as_str())
            .await?;
        pod.with_context(|| {
            format!(
                "there is no Pod {name} in namespace {}: check -n",
                self.namespace
            )
        })
    }

    pub async fn pods_of(
        &self,
        component: &str,
        node: Option<&str>,
    ) -> Result<Vec<Pod>, CallError> {
        let params = ListParams::default().labels(&format!("app.kubernetes.io/name={component}"));
        self.list(
            self.within(&self.system),
            node.map_or(params.clone(), |node| {
                params.fields(&format!("spec.nodeName={node}"))
            }),
        )
        .await
    }

    /// A page of a Keyrail Pod's admin port, through the API server. A page that says "not ready"
    /// is a page too.
    pub async fn page(&self, pod: &Pod, path: &str) -> Result<String, CallError> {
        let pods = Request::new(format!("/api/v1/namespaces/{}/pods", self.system));
        let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
        let port = containers
            .flat_map(|it| it.ports.iter().flatten())
            .find(|port| port.name.as_deref() == Some("admin"));
        let pod = format!(
            "{}:{}",
            pod.name_any(),
            port.map_or(8080, |port| port.container_port)
        );
        let request = pods
            .get_subresource(&format!("proxy/{path}"), &pod)
            .map_err(|error| CallError::Unreachable(error.to_string()))?;
        match self.call(self.client.request_text(request)).await {
            Err(CallError::Status { code: 503, message }) => Ok(message),
            page => page,
        }
    }
}

/// The status and message of a Pod's condition.
pub fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<(bool, &'a str)> {
    let condition = pod
        .status
        .as_ref()?
        .conditions
        .as_ref()?
        .iter()
        .find(|condition| condition.type_ == kind)?;
    Some((
        condition.status == "True",
        condition.message.as_deref().unwrap_or_default(),
    ))
}

pub fn is_ready(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_none()
        && condition(pod, "Ready").is_some_and(|(is_true, _)| is_true)
}

/// It may be unready, and still answer on its admin port.
pub fn is_running(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_none()
        && pod
            .status
            .as_ref()
            .is_some_and(|status| status.phase.as_deref() == Some("Running"))
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}
