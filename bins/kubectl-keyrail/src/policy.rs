//! A class's policy, as the issuer applies it.

pub mod gaps;

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Namespace;
use keyrail_api::secret_class::{Backend, SecretClass};
use keyrail_issuance::{
    ClassRules,
    policy::{BadPolicy, Policy, Unlisted},
    selector::Labels,
};
use keyrail_kube::CallError;
use keyrail_volume::ObjectName;
use kube::{ResourceExt, api::ListParams, core::PartialObjectMeta};

use crate::cluster::Cluster;

/// The labels of each namespace, by its name.
pub type NamespaceLabels = HashMap<String, Labels>;

pub struct ClassPolicy {
    pub name: ObjectName,
    pub policy: Policy,
    pub backend: Backend,
}

impl ClassPolicy {
    pub fn of(class: &SecretClass) -> Result<Self, BadPolicy> {
        let name = class.name_any();
        Ok(Self {
            name: ObjectName::typed(&name).map_err(|fix| BadPolicy {
                field: "metadata.name",
                value: name,
                fix: fix.to_string(),
            })?,
            policy: class.spec.effective_policy()?,
            backend: class.spec.backend.clone(),
        })
    }

    /// For a workload in a namespace with these labels.
    pub fn rules<'a>(&'a self, namespace_labels: Option<&'a Labels>) -> ClassRules<'a> {
        ClassRules {
            name: &self.name,
            policy: &self.policy,
            namespace_labels,
            names_pod_ips: matches!(self.backend, Backend::AutoTls(_)),
            vouches_for_names: !matches!(self.backend, Backend::K8sSearch(_)),
            certificates: None,
        }
    }

    /// The labels of `namespace`, if the policy goes by them.
    pub async fn labels(
        &self,
        cluster: &Cluster,
        namespace: &ObjectName,
    ) -> Result<Option<Labels>, CallError> {
        if self.policy.namespaces.selector().is_none() {
            return Ok(None);
        }
        let found = cluster.get(
            cluster.all::<PartialObjectMeta<Namespace>>(),
            namespace.as_str(),
        );
        Ok(found.await?.map(|it| it.labels().clone()))
    }

    /// Why `namespace` may not use the class, if it may not.
    pub async fn refusal(
        &self,
        cluster: &Cluster,
        namespace: &ObjectName,
    ) -> Result<Option<Unlisted>, CallError> {
        let labels = self.labels(cluster, namespace).await?;
        Ok(self
            .policy
            .admit(&self.name, namespace, labels.as_ref())
            .err())
    }
}

pub async fn namespace_labels(cluster: &Cluster) -> Result<NamespaceLabels, CallError> {
    let labels = |it: PartialObjectMeta<Namespace>| Some((it.name_any(), it.labels().clone()));
    let all = cluster
        .scan(cluster.all(), &ListParams::default(), labels)
        .await?;
    Ok(all.into_iter().collect())
}
