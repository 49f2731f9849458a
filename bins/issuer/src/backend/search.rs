//! The k8sSearch backend: copies a Secret that is found by its labels.

mod labelled;
mod listeners;

use std::{collections::HashMap, sync::Arc};

use keyrail_api::{
    pod::PodFacts,
    search::{CLASS, NODE, Query, label},
    secret_class::{K8sSearch, SearchNamespace},
};
use keyrail_bus::issue::{Body, Content, Times, Verdict};
use keyrail_kube::{Key, Mirror};
use keyrail_runtime::Server;
use keyrail_volume::{
    File, Notice, ObjectName,
    options::{Options, Output, Password},
};
use kube::{Api, Client, runtime::watcher};

use self::labelled::Labelled;
use super::stored_files;
use crate::{
    class::{self, BadClass, Class},
    order::Order,
    watches::{Contents, Place, Watches},
};

#[derive(Debug)]
pub struct Search {
    /// `None` for the Pod's own.
    pub namespace: Option<ObjectName>,
    trust_config_map: Option<ObjectName>,
}

impl Search {
    pub fn parse(spec: &K8sSearch) -> Result<Self, BadClass> {
        let namespace = match &spec.search_namespace {
            SearchNamespace::Pod {} => None,
            SearchNamespace::Name(name) => Some(class::name("searchNamespace.name", name)?),
        };
        let trust_config_map = spec
            .trust_store_config_map_name
            .as_ref()
            .map(|it| class::name("trustStoreConfigMapName", it));
        Ok(Self {
            namespace,
            trust_config_map: trust_config_map.transpose()?,
        })
    }
}

pub struct Searcher {
    client: Client,
    /// Only the Secrets that are labelled for a class.
    pub secrets: Mirror<Labelled>,
    pub trust: Watches<Contents>,
}

impl Searcher {
    pub fn start(server: &Server, client: &Client) -> Self {
        let labelled = watcher::Config::default()
            .labels(CLASS)
            .page_size(labelled::PAGE);
        let secrets = Mirror::start(
            "labelled Secrets",
            Api::all(client.clone()),
            labelled,
            |it| Some(Labelled::new(it)),
        );
        server.readiness.require(secrets.loaded());
        Self {
            client: client.clone(),
            secrets,
            trust: Watches::new(client, |contents| contents),
        }
    }

    pub async fn deliver(
        &self,
        settings: &Search,
        mut order: Order<'_>,
    ) -> Result<Content, Verdict> {
        let mut query = self
            .query(settings, order.pod, &order.options)
            .await
            .map_err(Verdict::Waiting)?;
        query.pin_to(order.node);
        let candidates = self.candidates(&query).map_err(Verdict::Waiting)?;
        let chosen = query.choose(&Vec::from_iter(
            candidates.iter().map(|(_, secret)| secret.metadata()),
        ));
        let (position, warnings) = chosen.ok_or_else(|| Verdict::Waiting(query.no_match()))?;
        let (key, secret) = &candidates[position];
        let revision = order.revision(&secret.version());
        order.answer_check(&revision, |_| None)?;
        order.warnings.extend(warnings);
        let contents = secret
            .contents(&self.client, key)
            .await
            .map_err(Verdict::Waiting)?;
        let files = stored_files::files(&contents.data, &order.options.output, &order.password);
        let files = files.map_err(|fault| {
            Verdict::Waiting(Notice::new(
                "WaitingForSecret",
                format_args!("Secret {key} {fault}"),
            ))
        })?;
        Ok(order.content(Body::Files(files), revision, Times::default()))
    }

    pub async fn nodes(
        &self,
        settings: &Search,
        pod: &PodFacts,
        options: &Options,
    ) -> Result<Option<Vec<String>>, Notice> {
        let query = self.query(settings, pod, options).await?;
        if !query.is_node_scoped {
            return Ok(None);
        }
        let mut nodes: Vec<_> = self
            .candidates(&query)?
            .iter()
            .filter_map(|(_, it)| label(it.metadata(), NODE).map(str::to_owned))
            .collect();
        nodes.sort();
        nodes.dedup();
        if nodes.is_empty() {
            Err(query.no_match())
        } else {
            Ok(Some(nodes))
        }
    }

    pub fn trust_files(
        &self,
        class: &Class,
        settings: &Search,
        namespace: &ObjectName,
        output: &Output,
    ) -> Result<Vec<File>, Notice> {
        let unset = || {
            Notice::new(
                "InvalidClass",
                format_args!(
                    "SecretClass {} has no trust to give: set its trustStoreConfigMapName",
                    class.name
                ),
            )
        };
        let name = settings.trust_config_map.as_ref().ok_or_else(unset)?;
        let place = Place::ConfigMap(Key::new(
            settings.namespace.as_ref().unwrap_or(namespace),
            name,
        ));
        let waiting = |cause: &dyn std::fmt::Display| {
            Notice::new("WaitingForTrustRoot", format_args!("{place} {cause}"))
        };
        let source = self
            .trust
            .peek(&place)?
            .ok_or_else(|| waiting(&"does not exist: create it"))?;
        // All of a ConfigMap is public.
        let files = match output.format {
            None => stored_files::as_they_are(&source.data, true),
            Some(_) => stored_files::files(&source.data, output, &Password::default()),
        };
        files.map_err(|fault| waiting(&fault))
    }

    /// The versions of the Secrets that each class has in each namespace.
    pub fn versions(&self) -> HashMap<(String, String), Vec<String>> {
        let mut versions: HashMap<_, Vec<_>> = HashMap::new();
        for (key, secret) in self.secrets.entries() {
            versions
                .entry((
                    label(secret.metadata(), CLASS)
                        .unwrap_or_default()
                        .to_owned(),
                    key.namespace,
                ))
                .or_default()
                .push(secret.version());
        }
        versions.values_mut().for_each(|versions| versions.sort());
        versions
    }

    async fn query(
        &self,
        settings: &Search,
        pod: &PodFacts,
        options: &Options,
    ) -> Result<Query, Notice> {
        let listeners = listeners::describe(&self.client, pod, options).await?;
        Ok(Query::new(
            settings.namespace.as_ref().unwrap_or(&pod.id.namespace),
            &pod.id.name,
            options,
            &listeners,
        ))
    }

    fn candidates(&self, query: &Query) -> Result<Vec<(Key, Arc<Labelled>)>, Notice> {
        if let Some(cause) = self.secrets.loaded().cause() {
            return Err(Notice::new(
                keyrail_bus::UNAVAILABLE,
                format_args!("the issuer has not listed Secrets yet ({cause})"),
            ));
        }
        Ok(self.secrets.select_in(query.namespace.as_str(), |secret| {
            query.matches(secret.metadata())
        }))
    }
}
