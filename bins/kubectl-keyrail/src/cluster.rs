//! The cluster of the user's kubeconfig, and Keyrail's own Pods in it.

mod cache;
mod progress;

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::{
    NamespaceResourceScope,
    api::{core::v1::Pod, rbac::v1::ClusterRoleBinding},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use keyrail_api::secret_class::SecretClass;
use keyrail_kube::{CallError, Item, Reader};
use keyrail_volume::{ObjectName, duration};
use kube::{
    Api, Client, Config, CustomResourceExt, Resource, ResourceExt,
    api::ListParams,
    config::{KubeConfigOptions, Kubeconfig},
    core::Request,
};
use serde::de::DeserializeOwned;

use self::{cache::Cache, progress::Progress};
use crate::output;

/// How many Pods are looked into at a time.
pub const AT_ONCE: usize = 16;
/// The fix for a part of the install that is missing.
pub const REINSTALL: &str = "kubectl apply -k OVERLAY    # or helm upgrade";
/// The fix for a CA that is lost.
pub const RESTORE_CA: &str = "kubectl create -f CA-BACKUP.yaml";
/// Of [`Cluster::page`].
pub const PAGE_NEEDS: &str =
    "that needs `get` on pods/proxy, and TCP 8080 open from the control plane to the Pods";
const PAGE_SIZE: u32 = 500;
/// Where the manifests install Keyrail, unless they are told otherwise.
const USUAL_NAMESPACE: &str = "keyrail-system";

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct KubeFlags {
    /// The namespace [default: the context's]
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
    /// The namespace that Keyrail is installed in [default: found in the cluster]
    #[arg(long, global = true, env = "KEYRAIL_NAMESPACE", value_parser = ObjectName::typed)]
    keyrail_namespace: Option<ObjectName>,
}

#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    pub namespace: String,
    pub system: String,
    pub time_limit: Duration,
    cache: Option<Arc<Cache>>,
}

pub trait Kind:
    Resource<DynamicType = ()> + Clone + DeserializeOwned + fmt::Debug + Send + Sync + 'static
{
}
impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + fmt::Debug + Send + Sync + 'static>
    Kind for K
{
}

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
        let mut cluster = Self {
            client: keyrail_kube::client(config)?,
            namespace,
            system: USUAL_NAMESPACE.to_owned(),
            time_limit,
            cache: None,
        };
        let system = match flags.keyrail_namespace {
            Some(given) => Some(given),
            None => cluster.find_system().await?,
        };
        if let Some(system) = system {
            cluster.system = system.to_string();
        }
        Ok(cluster)
    }

    /// Keyrail's namespace, from objects that must name it. Every user may read the first. The
    /// second serves while that is missing, or still a predecessor's.
    async fn find_system(&self) -> Result<Option<ObjectName>, CallError> {
        fn if_readable<T>(read: Result<Option<T>, CallError>) -> Result<Option<T>, CallError> {
            match read {
                Err(error) if !matches!(error, CallError::Unreachable(_)) => Ok(None),
                read => read,
            }
        }
        let crd = self.get(
            self.all::<CustomResourceDefinition>(),
            SecretClass::crd_name(),
        );
        let webhook = if_readable(crd.await)?
            .and_then(|crd| crd.spec.conversion?.webhook?.client_config?.service)
            .filter(|service| service.name.contains("conversion-webhook"));
        if let Some(service) = webhook {
            return Ok(service.namespace.parse().ok());
        }
        let binding = self.get(self.all::<ClusterRoleBinding>(), "keyrail-issuer");
        let subjects = if_readable(binding.await)?.and_then(|binding| binding.subjects);
        let mut namespaces = subjects.into_iter().flatten().filter_map(|it| it.namespace);
        Ok(namespaces.find_map(|namespace| namespace.parse().ok()))
    }

    /// The same cluster, in which `get`, `list` and `page` ask for each thing only once.
    pub fn snapshot(&self) -> Self {
        Self {
            cache: Some(Arc::default()),
            ..self.clone()
        }
    }

    /// In a snapshot, the first answer of its type under `key`.
    pub async fn remember<T>(&self, key: String, read: impl Future<Output = T>) -> T
    where
        T: Clone + Send + Sync + 'static,
    {
        // On the heap, since the checks of one Pod would otherwise hold many copies of it.
        let read = Box::pin(read);
        match &self.cache {
            Some(cache) => cache.get_or_read(key, read).await,
            None => read.await,
        }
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

    pub fn within_or_all<K: Kind<Scope = NamespaceResourceScope>>(
        &self,
        namespace: Option<&str>,
    ) -> Api<K> {
        namespace.map_or_else(|| self.all(), |namespace| self.within(namespace))
    }

    /// `None` also when the kind is not installed.
    pub async fn get<K: Kind>(&self, api: Api<K>, name: &str) -> Result<Option<K>, CallError> {
        if !is_path_segment(name) {
            return Ok(None);
        }
        let read = async {
            match self.call(api.get(name)).await {
                Err(error) if error.is_not_found() => Ok(None),
                found => found.map(Some),
            }
        };
        self.remember(format!("{}/{name}", api.resource_url()), read)
            .await
    }

    /// One object that cannot be read is named, and hides no other.
    pub async fn list<K: Kind>(
        &self,
        api: Api<K>,
        params: ListParams,
    ) -> Result<Vec<K>, CallError> {
        let key = format!("{} {params:?}", api.resource_url());
        let read = async {
            let mut objects = Vec::new();
            let add = |item| objects.extend(readable(item));
            self.call(async { Ok(Reader::new(api).page(&params, add).await) })
                .await??;
            Ok(objects)
        };
        self.remember(key, read).await
    }

    /// Like [`Self::list`], for more objects than are worth keeping. It reads them in pages.
    pub async fn scan<K: Kind, T>(
        &self,
        api: Api<K>,
        params: &ListParams,
        keep: impl Fn(K) -> Option<T>,
    ) -> Result<Vec<T>, CallError> {
        let (reader, mut params) = (Reader::new(api), params.clone().limit(PAGE_SIZE));
        let (mut kept, mut progress) = (Vec::new(), Progress::default());
        loop {
            // The time limit is for each page.
            let add = |item| kept.extend(readable(item).and_then(&keep));
            let list = self
                .call(async { Ok(reader.page(&params, add).await) })
                .await??;
            match list.next_page() {
                Some(token) => params.continue_token = Some(token.to_owned()),
                None => return Ok(kept),
            }
            progress.add(PAGE_SIZE, &K::plural(&()));
        }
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
        let key = request.uri().to_string();
        match self
            .remember(key, self.call(self.client.request_text(request)))
            .await
        {
            Err(CallError::Status { code: 503, message }) => Ok(message),
            page => page,
        }
    }
}

fn readable<K>(Item { identity, object }: Item<K>) -> Option<K> {
    object
        .map_err(|cause| output::warn(format_args!("{identity} is left out, because {cause}")))
        .ok()
}

/// A Pod may refer to any text as a name, and the client puts that into a URL as it is.
fn is_path_segment(name: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "-_.:".contains(it);
    !matches!(name, "" | "." | "..") && name.chars().all(is_plain)
}

pub fn is_forbidden(error: &CallError) -> bool {
    matches!(error, CallError::Status { code: 403, .. })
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
