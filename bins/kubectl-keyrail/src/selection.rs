//! Finds the objects that a command's arguments stand for.

use std::collections::HashSet;

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use keyrail_api::{
    cert_manager::{Certificate, CertificateRequest},
    secrets_store::{SecretProviderClass, SecretSync},
    trust_store::TrustStore,
};
use keyrail_kube::CallError;
use keyrail_volume::ObjectName;
use kube::{ResourceExt, api::ListParams};

use crate::{
    classes,
    cluster::{Cluster, is_forbidden},
    events::Events,
    output, sockets,
    target::{Target, TargetFlags, Type},
    volumes::{uses_class, uses_keyrail},
    workload::{self, Workload},
};

#[derive(Default)]
pub struct Selection {
    /// What was asked for, in words.
    pub subject: String,
    /// Exactly one Pod or namespace was named.
    pub is_single: bool,
    /// No name was given, so only what concerns Keyrail is of interest.
    pub is_search: bool,
    pub pods: Vec<Pod>,
    pub workloads: Vec<Selected>,
    pub classes: Vec<ObjectName>,
    /// With their namespaces.
    pub provider_classes: Vec<(String, ObjectName)>,
    pub syncs: Vec<SecretSync>,
    pub trust_stores: Vec<TrustStore>,
    pub certificates: Vec<Certificate>,
    pub requests: Vec<CertificateRequest>,
    pub namespaces: Vec<ObjectName>,
}

pub struct Selected {
    pub workload: Workload,
    /// It was named, and has no Pods that could be explained in its place.
    pub is_bare: bool,
}

pub async fn select(cluster: &Cluster, flags: &TargetFlags) -> Result<Selection> {
    let mut finder = Finder {
        cluster,
        namespace: (!flags.all_namespaces).then_some(&cluster.namespace),
        labels: ListParams {
            label_selector: flags.selector.clone(),
            ..ListParams::default()
        },
        found: Selection::default(),
    };
    match flags.target()? {
        Target::Everything => finder.everything().await?,
        Target::Types(types) => finder.types(&types).await?,
        Target::Named(objects) => finder.named(&objects).await?,
        Target::PodOrType(name, kind) => {
            let pods = cluster.within::<Pod>(&cluster.namespace);
            match cluster.get(pods, name.as_str()).await {
                Ok(Some(_)) => finder.named(&[(Type::Pod, name)]).await?,
                _ => finder.types(&[kind]).await?,
            }
        }
    }
    let (mut found, mut seen) = (finder.found, HashSet::new());
    found.pods.retain(|pod| seen.insert(pod.uid()));
    Ok(found)
}

struct Finder<'a> {
    cluster: &'a Cluster,
    /// `None` for all.
    namespace: Option<&'a str>,
    labels: ListParams,
    found: Selection,
}

impl Finder<'_> {
    fn place(&self) -> String {
        let labels = self.labels.label_selector.as_ref();
        let labels = labels
            .map(|it| format!(" with labels {it}"))
            .unwrap_or_default();
        match self.namespace {
            Some(namespace) => format!("namespace {namespace}{labels}"),
            None => format!("all namespaces{labels}"),
        }
    }

    async fn everything(&mut self) -> Result<()> {
        (self.found.subject, self.found.is_search) = (self.place(), true);
        self.found.pods = self
            .pods(self.namespace, &self.labels, uses_keyrail)
            .await?;
        for kind in workload::TYPES {
            let workloads = if_permitted(kind, self.workloads(kind).await)?;
            // Each of a Deployment's old ReplicaSets would say the same as the Deployment.
            let is_covered = |it: &Workload| {
                let mut found = self.found.workloads.iter();
                kind == Type::ReplicaSet && found.any(|other| it.is_owned_by(&other.workload))
            };
            let wanted: Vec<_> = workloads
                .into_iter()
                .filter(|it| {
                    (it.is_short() || it.condition("ReplicaFailure").is_some()) && !is_covered(it)
                })
                .map(|workload| Selected {
                    workload,
                    is_bare: false,
                })
                .collect();
            self.found.workloads.extend(wanted);
        }
        self.found.trust_stores = if_permitted(Type::TrustStore, self.trust_stores().await)?;
        self.found.syncs = if_installed(self.syncs().await)?;
        self.found.certificates = if_installed(self.certificates().await)?;
        let mut requests = if_installed(self.requests().await)?;
        // The others are explained with their Certificates.
        requests.retain(|it| it.certificate().is_none());
        self.found.requests = requests;
        Ok(())
    }

    async fn types(&mut self, types: &[Type]) -> Result<()> {
        (self.found.subject, self.found.is_search) = (self.place(), true);
        let cluster = self.cluster;
        for kind in types.iter().copied() {
            match kind {
                Type::Pod => {
                    let pods = self
                        .pods(self.namespace, &self.labels, uses_keyrail)
                        .await?;
                    self.found.pods.extend(pods);
                }
                Type::TrustStore => self.found.trust_stores = self.trust_stores().await?,
                Type::SecretSync => self.found.syncs = self.syncs().await?,
                Type::Certificate => self.found.certificates = self.certificates().await?,
                Type::CertificateRequest => self.found.requests = self.requests().await?,
                Type::SecretClass => {
                    for class in classes::usable(cluster, self.namespace).await? {
                        self.class(kind, "", class.name.parse()?).await?;
                    }
                }
                Type::SecretProviderClass => {
                    let api = cluster.within_or_all::<SecretProviderClass>(self.namespace);
                    for class in cluster.list(api, ListParams::default()).await? {
                        let namespace = class.namespace().unwrap_or_default();
                        self.class(kind, &namespace, class.name_any().parse()?)
                            .await?;
                    }
                }
                Type::Namespace => {
                    let going = |it: Namespace| {
                        it.metadata
                            .deletion_timestamp
                            .and(it.metadata.name)?
                            .parse()
                            .ok()
                    };
                    self.found.namespaces =
                        cluster.scan(cluster.all(), &self.labels, going).await?;
                }
                _ => {
                    for workload in self.workloads(kind).await? {
                        if workload.is_short() || uses_keyrail(&workload.template_pod()) {
                            self.workload(workload).await?;
                        }
                    }
                    self.found.pods.retain(uses_keyrail);
                }
            }
        }
        Ok(())
    }

    async fn named(&mut self, objects: &[(Type, ObjectName)]) -> Result<()> {
        let (cluster, namespace) = (self.cluster, self.cluster.namespace.as_str());
        let subject = |(kind, name): &(Type, ObjectName)| match kind.is_namespaced() {
            true => format!("{kind} {namespace}/{name}"),
            false => format!("{kind} {name}"),
        };
        self.found.subject = objects.iter().map(subject).collect::<Vec<_>>().join(", ");
        self.found.is_single = matches!(objects, [(Type::Pod | Type::Namespace, _)]);
        for (kind, name) in objects.iter().cloned() {
            let is_found = match kind {
                Type::Pod => {
                    let pod = cluster
                        .get(cluster.within(namespace), name.as_str())
                        .await?;
                    pod.map(|pod| self.found.pods.push(pod)).is_some()
                }
                Type::TrustStore => {
                    let store = cluster
                        .get(cluster.within(namespace), name.as_str())
                        .await?;
                    store.map(|it| self.found.trust_stores.push(it)).is_some()
                }
                Type::SecretSync => {
                    let found = cluster
                        .get(cluster.within(namespace), name.as_str())
                        .await?;
                    found.map(|it| self.found.syncs.push(it)).is_some()
                }
                Type::Certificate => {
                    let found = cluster
                        .get(cluster.within(namespace), name.as_str())
                        .await?;
                    found.map(|it| self.found.certificates.push(it)).is_some()
                }
                Type::CertificateRequest => {
                    let found = cluster
                        .get(cluster.within(namespace), name.as_str())
                        .await?;
                    found.map(|it| self.found.requests.push(it)).is_some()
                }
                Type::Namespace => {
                    self.found.namespaces.push(name);
                    continue;
                }
                // That a class does not exist is a cause like any other.
                Type::SecretClass | Type::SecretProviderClass => {
                    self.class(kind, namespace, name).await?;
                    continue;
                }
                _ => {
                    let name = Some(name.as_str());
                    let mut found =
                        Workload::read(cluster, kind, Some(namespace), name, &self.labels).await?;
                    match found.pop() {
                        Some(workload) => self.workload(workload).await.map(|()| true)?,
                        None => false,
                    }
                }
            };
            if !is_found {
                return Err(absent(cluster, kind, &name).await);
            }
        }
        Ok(())
    }

    async fn class(&mut self, kind: Type, namespace: &str, name: ObjectName) -> Result<()> {
        let within = if kind.is_namespaced() {
            Some(namespace)
        } else {
            self.namespace
        };
        let default = sockets::default_class(self.cluster).await;
        let has_socket = |pod: &Pod| {
            kind == Type::SecretClass && sockets::uses_class(pod, &name, default.as_ref())
        };
        let users = self.pods(within, &self.labels, |pod| {
            uses_class(pod, kind, &name) || has_socket(pod)
        });
        let users = users.await?;
        self.found.pods.extend(users);
        match kind {
            Type::SecretClass => self.found.classes.push(name),
            _ => self
                .found
                .provider_classes
                .push((namespace.to_owned(), name)),
        }
        Ok(())
    }

    /// Adds a workload with its Pods, and a CronJob with its Jobs.
    async fn workload(&mut self, workload: Workload) -> Result<()> {
        let (namespace, mut jobs) = (Some(workload.namespace()), Vec::new());
        if workload.kind == Type::CronJob {
            jobs = Workload::read(
                self.cluster,
                Type::Job,
                namespace,
                None,
                &ListParams::default(),
            )
            .await?;
            jobs.retain(|job| job.is_owned_by(&workload));
        }
        let mut pods = Vec::new();
        for owner in jobs.iter().chain([&workload]) {
            if let Some(selector) = owner.selector() {
                let params = ListParams::default().labels_from(&selector);
                pods.extend(self.pods(namespace, &params, |pod| owner.owns(pod)).await?);
            }
        }
        let is_bare = pods.is_empty();
        let jobs = jobs.into_iter().map(|workload| Selected {
            workload,
            is_bare: false,
        });
        self.found.pods.extend(pods);
        self.found.workloads.push(Selected { workload, is_bare });
        self.found.workloads.extend(jobs);
        Ok(())
    }

    async fn pods(
        &self,
        namespace: Option<&str>,
        params: &ListParams,
        is_wanted: impl Fn(&Pod) -> bool,
    ) -> Result<Vec<Pod>> {
        let api = self.cluster.within_or_all(namespace);
        let pods = self
            .cluster
            .scan(api, params, |pod| Some(pod).filter(&is_wanted));
        pods.await.map_err(|error| match namespace {
            None if is_forbidden(&error) => {
                anyhow!("you may not list the Pods of all namespaces: leave out -A, and name yours with -n")
            }
            _ => error.into(),
        })
    }

    async fn workloads(&self, kind: Type) -> Result<Vec<Workload>, CallError> {
        Workload::read(self.cluster, kind, self.namespace, None, &self.labels).await
    }

    async fn trust_stores(&self) -> Result<Vec<TrustStore>, CallError> {
        let api = self.cluster.within_or_all(self.namespace);
        self.cluster.scan(api, &self.labels, Some).await
    }

    async fn syncs(&self) -> Result<Vec<SecretSync>, CallError> {
        let api = self.cluster.within_or_all(self.namespace);
        self.cluster.scan(api, &self.labels, Some).await
    }

    async fn certificates(&self) -> Result<Vec<Certificate>, CallError> {
        let ours = |it: Certificate| it.spec.issuer_ref.is_ours().then_some(it);
        let api = self.cluster.within_or_all(self.namespace);
        self.cluster.scan(api, &self.labels, ours).await
    }

    async fn requests(&self) -> Result<Vec<CertificateRequest>, CallError> {
        let ours = |it: CertificateRequest| it.spec.issuer_ref.is_ours().then(|| it.slim());
        let api = self.cluster.within_or_all(self.namespace);
        self.cluster.scan(api, &self.labels, ours).await
    }
}

/// For a kind that many clusters lack. Without its CRD, no role grants it either.
fn if_installed<T>(listed: Result<Vec<T>, CallError>) -> Result<Vec<T>, CallError> {
    match listed {
        Err(error) if is_forbidden(&error) || error.is_not_found() => Ok(Vec::new()),
        listed => listed,
    }
}

/// A search goes on without a kind that the user may not list, or that is not installed.
fn if_permitted<T>(kind: Type, listed: Result<Vec<T>, CallError>) -> Result<Vec<T>, CallError> {
    match listed {
        Err(error) if is_forbidden(&error) || error.is_not_found() => {
            output::warn(format_args!("{kind}s are left out, because {error}"));
            Ok(Vec::new())
        }
        listed => listed,
    }
}

/// An object that the gate denied does not exist, but has an Event.
async fn absent(cluster: &Cluster, kind: Type, name: &ObjectName) -> anyhow::Error {
    let namespace = &cluster.namespace;
    let events = Events::of(cluster, namespace).await.unwrap_or_default();
    let denial = events
        .by_name(&kind.to_string(), name.as_str())
        .find(|event| event.reason == "NeedsMissing");
    match denial {
        Some(event) => anyhow!(
            "there is no {kind} {name} in namespace {namespace}. The gate said of it {}: {}",
            output::relative(event.time),
            event.message
        ),
        None => anyhow!("there is no {kind} {name} in namespace {namespace}: check -n"),
    }
}
