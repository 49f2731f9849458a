//! The k8sSearch backend: copies a Secret that is found by its labels.

mod caches;
mod labelled;
mod listeners;

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use keyrail_api::{
    pod::PodFacts,
    search::{NODE, Query, label},
    secret_class::{K8sSearch, SearchNamespace},
};
use keyrail_kube::Key;
use keyrail_messages::issue::{Revision, Times};
use keyrail_pki::Certificate;
use keyrail_volume::{
    Notice, ObjectName, Reason,
    options::{Options, Output, Password},
};

pub use self::caches::Caches;
use self::labelled::Labelled;
use super::{
    Material,
    fields::{self, BadClass},
    interface::{Backend, Capabilities, TrustSource},
    order::{NotServed, Order, Outcome},
    stored_files::{self, Files},
};
use crate::{rate_limit::Meter, watches::ObjectRef};

pub struct Search {
    class: ObjectName,
    /// Where to search, or `None` for the Pod's own namespace.
    pub namespace: Option<ObjectName>,
    trust_config_map: Option<ObjectName>,
    caches: Arc<Caches>,
}

impl Search {
    pub fn new(
        class: &ObjectName,
        spec: &K8sSearch,
        caches: Arc<Caches>,
    ) -> Result<Self, BadClass> {
        let namespace = match &spec.search_namespace {
            SearchNamespace::Pod {} => None,
            SearchNamespace::Name(name) => Some(fields::name("searchNamespace.name", name)?),
        };
        let config_map = spec
            .trust_store_config_map_name
            .as_ref()
            .map(|it| fields::name("trustStoreConfigMapName", it));
        Ok(Self {
            class: class.clone(),
            namespace,
            trust_config_map: config_map.transpose()?,
            caches,
        })
    }

    async fn query(
        &self,
        pod: &PodFacts,
        options: &Options,
        meter: &Meter<'_>,
    ) -> Result<Query, Notice> {
        let listeners = listeners::describe(&self.caches.client, pod, options, meter).await?;
        Ok(Query::new(
            self.namespace.as_ref().unwrap_or(&pod.id.namespace),
            &pod.id,
            options,
            &listeners,
        ))
    }

    fn trust_source(&self, namespace: &ObjectName) -> Option<ObjectRef> {
        let name = self.trust_config_map.as_ref()?;
        Some(ObjectRef::ConfigMap(Key::new(
            self.namespace.as_ref().unwrap_or(namespace),
            name,
        )))
    }
}

#[async_trait]
impl Backend for Search {
    fn capabilities(&self) -> Capabilities<'_> {
        Capabilities {
            signs_callers_key: false,
            names_pod_ips: true,
            vouches_for_names: false,
            makes_certificates: false,
            trust: Some(self),
            ca: None,
            search: Some(self),
        }
    }

    async fn issue(&self, mut order: Order<'_>) -> Result<Outcome, NotServed> {
        let mut query = self
            .query(order.pod, &order.options, order.meter)
            .await
            .map_err(NotServed::Waiting)?;
        query.pin_to(order.node);
        let candidates = self.caches.candidates(&query).map_err(NotServed::Waiting)?;
        let revision_of = |(key, secret): &(Key, Arc<Labelled>)| Revision {
            source: Some(key.name.clone()),
            ..order.revision(&secret.version())
        };
        let held = match order.held {
            // A record of version 1 need not name its Secret, which then shows in the digest.
            Some(held) => held.source.clone().or_else(|| {
                let mut revisions = candidates.iter().map(revision_of);
                revisions.find(|it| it.digest == held.digest)?.source
            }),
            None => order.held_source.map(str::to_owned),
        };
        let secrets = candidates.iter().map(|(_, secret)| secret.metadata());
        let chosen = query.choose(&Vec::from_iter(secrets), held.as_deref());
        let (position, warnings) = chosen.ok_or_else(|| NotServed::Waiting(query.no_match()))?;
        let (key, secret) = &candidates[position];
        let revision = revision_of(&candidates[position]);
        if let Some(answer) = order.check(&revision) {
            return Ok(answer);
        }
        order.warnings.extend(warnings);
        let contents = secret
            .contents(&self.caches.client, key, order.meter)
            .await
            .map_err(NotServed::Waiting)?;
        let files = stored_files::files(&contents.data, &order.options.output, &order.password);
        let Files { files, warnings } = files.map_err(|fault| fault.in_secret(key))?;
        order.warnings.extend(warnings);
        let material = Material::of_copy(key, &contents, &order.options.output);
        // The expiry is sent along, because the node cannot open a PKCS#12 store to read it.
        let expires_at = material.certificate.as_ref().map(Certificate::not_after);
        order.with_files(
            files,
            material,
            revision,
            Times {
                expires_at,
                ..Times::default()
            },
        )
    }

    fn sources(&self, namespace: &ObjectName) -> Result<String, Notice> {
        let searched = self.namespace.as_ref().unwrap_or(namespace);
        self.caches.digest(&self.class, searched)
    }

    fn health(&self) -> Result<Option<Notice>, Notice> {
        Ok(None)
    }
}

impl Search {
    /// The nodes on which the volume could be mounted, or `None` for all.
    pub async fn nodes(
        &self,
        pod: &PodFacts,
        options: &Options,
        meter: &Meter<'_>,
    ) -> Result<Option<Vec<String>>, Notice> {
        let query = self.query(pod, options, meter).await?;
        if !query.is_node_scoped {
            return Ok(None);
        }
        let candidates = self.caches.candidates(&query)?;
        let mut nodes: Vec<_> = candidates
            .iter()
            .filter_map(|(_, secret)| label(secret.metadata(), NODE).map(str::to_owned))
            .collect();
        nodes.sort();
        nodes.dedup();
        if nodes.is_empty() {
            Err(query.no_match())
        } else {
            Ok(Some(nodes))
        }
    }
}

impl TrustSource for Search {
    fn files(&self, namespace: &ObjectName, output: &Output) -> Result<Files, Notice> {
        let source = self.trust_source(namespace).ok_or_else(|| {
            let fault = format_args!(
                "SecretClass {} has no trust to give: set its trustStoreConfigMapName",
                self.class
            );
            Notice::new(Reason::InvalidClass, fault)
        })?;
        let waiting = |cause: &dyn fmt::Display| {
            Notice::new(
                Reason::WaitingForTrustRoot,
                format_args!("{source} {cause}"),
            )
        };
        let config_map = self
            .caches
            .trust
            .peek(&source)?
            .ok_or_else(|| waiting(&"does not exist: create it"))?;
        // All of a ConfigMap is public.
        let files = match output.format {
            None => stored_files::as_they_are(&config_map.data, true).map(Files::from),
            Some(_) => stored_files::files(&config_map.data, output, &Password::default()),
        };
        files.map_err(|fault| waiting(&fault))
    }

    fn version(&self, namespace: &ObjectName) -> String {
        match self
            .trust_source(namespace)
            .map(|source| self.caches.trust.peek(&source))
        {
            Some(Ok(Some(config_map))) => config_map.version(),
            Some(Err(cause)) => cause.message,
            Some(Ok(None)) | None => String::new(),
        }
    }

    fn differs_by_namespace(&self) -> bool {
        true
    }
}
