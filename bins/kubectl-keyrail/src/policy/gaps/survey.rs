//! Reads what is in use from the API server alone, so that it works beside any release or driver.

use std::{collections::HashMap, net::IpAddr};

use k8s_openapi::api::core::v1::Secret;
use keyrail_api::{
    listeners::{Ingress, ListenerScope, POD_LISTENERS_PREFIX, PodListeners, PodListenersSpec},
    node::NodeView,
    pod::{PodFacts, PodView},
    search,
    secret_class::SecretClass,
    service::{ServiceAddresses, ServiceView},
    trust_store::TrustStore,
};
use keyrail_kube::{CallError, Key};
use keyrail_volume::{
    ObjectName,
    address::{Address, ClusterDomain},
};
use kube::{
    ResourceExt,
    api::{ListParams, ObjectMeta},
    core::PartialObjectMeta,
};

use super::searched_namespace;
use crate::{
    cluster::{Cluster, Kind},
    policy::{ClassPolicy, NamespaceLabels, namespace_labels},
};

#[derive(Default)]
pub struct Survey {
    pub(super) classes: HashMap<ObjectName, ClassPolicy>,
    pub(super) namespaces: NamespaceLabels,
    /// Those with a volume that was served. A finished one stands for its CronJob.
    pub(super) pods: Vec<PodFacts>,
    /// The class and namespace of each that has not been refused.
    pub(super) trust_stores: Vec<(ObjectName, ObjectName)>,
    pub(super) listeners: HashMap<Key, PodListenersSpec>,
    pub(super) services: Vec<ServiceAddresses>,
    pub(super) node_ips: HashMap<String, Vec<IpAddr>>,
    /// The labelled Secrets of each class that searches one namespace.
    pub(super) secrets: HashMap<ObjectName, Vec<ObjectMeta>>,
    /// The usual one. Under another, a Service's full name still needs no consent.
    pub(super) domain: ClusterDomain,
}

impl Survey {
    pub async fn take(cluster: &Cluster, classes: &[SecretClass]) -> Result<Self, CallError> {
        let served = |pod: PodView| {
            pod.facts()
                .filter(|it| it.volumes.iter().any(|it| it.was_served))
        };
        let (pods, trust_stores, namespaces) = tokio::try_join!(
            all(cluster, served),
            all(cluster, unrefused),
            namespace_labels(cluster),
        )?;
        let classes = classes.iter().filter_map(|it| ClassPolicy::of(it).ok());
        let mut survey = Self {
            classes: classes.map(|it| (it.name.clone(), it)).collect(),
            pods,
            trust_stores,
            namespaces,
            ..Self::default()
        };
        let listeners =
            |it: PodListeners| Some((Key::new(it.namespace()?, it.name_any()), it.spec));
        survey.listeners.extend(all(cluster, listeners).await?);
        if !survey.listeners.is_empty() {
            survey.services = all(cluster, ServiceView::addresses).await?;
            let ips = |node: NodeView| Some((node.name_any(), node.ips()));
            survey.node_ips.extend(all(cluster, ips).await?);
        }
        for class in survey.classes.values() {
            if let Some(namespace) = searched_namespace(class) {
                let secrets = cluster.within::<PartialObjectMeta<Secret>>(namespace.as_str());
                let labelled =
                    ListParams::default().labels(&format!("{}={}", search::CLASS, class.name));
                let secrets = cluster
                    .scan(secrets, &labelled, |it| Some(it.metadata))
                    .await?;
                survey.secrets.insert(class.name.clone(), secrets);
            }
        }
        Ok(survey)
    }

    pub(super) fn class(&self, name: &ObjectName) -> Option<&ClassPolicy> {
        self.classes.get(name)
    }

    /// The addresses that a Pod's listener volume had at its mount.
    pub(super) fn listener(
        &self,
        pod: &PodFacts,
        volume: &ObjectName,
    ) -> Option<(ListenerScope, Vec<Address>)> {
        let key = Key::new(
            &pod.id.namespace,
            format_args!("{POD_LISTENERS_PREFIX}{}", pod.id.uid),
        );
        let listener = self.listeners.get(&key)?.listeners.get(volume.as_str())?;
        let ingresses = listener.ingress_addresses.iter().flatten();
        Some((
            listener.scope,
            ingresses.filter_map(Ingress::parse).collect(),
        ))
    }
}

/// Empty if the kind is not installed.
async fn all<K: Kind, T>(
    cluster: &Cluster,
    keep: impl Fn(K) -> Option<T>,
) -> Result<Vec<T>, CallError> {
    match cluster
        .scan(cluster.all(), &ListParams::default(), keep)
        .await
    {
        Err(error) if error.is_not_found() => Ok(Vec::new()),
        listed => listed,
    }
}

/// secret-operator writes no status, and refuses no namespace.
fn unrefused(store: TrustStore) -> Option<(ObjectName, ObjectName)> {
    let mut conditions = store.status.iter().flat_map(|it| &it.conditions);
    let class = ObjectName::typed(&store.spec.secret_class_name).ok();
    class
        .filter(|_| conditions.all(|it| it.status == "True"))
        .zip(store.namespace()?.parse().ok())
}
