//! The Secrets and ConfigMaps that all k8sSearch classes copy from.

use std::{collections::HashMap, sync::Arc};

use keyrail_api::search::{CLASS, Query, label};
use keyrail_kube::{Key, Mirror, Quota};
use keyrail_runtime::Server;
use keyrail_volume::{Notice, ObjectName};
use kube::{Client, runtime::watcher};

use super::labelled::{self, Labelled};
use crate::{
    access::Secrets,
    digest::digest,
    listed::check_listed,
    watches::{ObjectData, Watcher, Watches},
};

/// Room for about 7,000 Secrets with a key and a certificate.
const QUOTA: Quota<Labelled> = Quota {
    mib_per_namespace: 64,
    weigh: Labelled::weight,
};

pub struct Caches {
    pub(super) client: Client,
    /// Only the Secrets that are labelled for a class.
    pub secrets: Secrets<Labelled>,
    pub trust: Watches<ObjectData>,
}

impl Caches {
    pub fn start(server: &Server, watcher: &Watcher) -> Self {
        let Watcher { client, access, .. } = watcher;
        let labelled = watcher::Config::default()
            .labels(CLASS)
            .page_size(labelled::PAGE);
        let secrets = access.watch("labelled Secrets", client, &labelled, QUOTA, |it| {
            Some(Labelled::new(it))
        });
        // One namespace without its RoleBinding must not stop the issuer for all.
        for all in secrets.mirrors().filter(|_| !access.is_confined()) {
            server.readiness.require(all.loaded());
        }
        Self {
            client: client.clone(),
            secrets,
            trust: Watches::new(watcher, |contents| contents),
        }
    }

    /// The versions of the Secrets that each class has in each namespace.
    pub fn versions(&self) -> HashMap<(String, String), Vec<String>> {
        let mut versions: HashMap<_, Vec<_>> = HashMap::new();
        for (key, secret) in self.secrets.select(|_, _| true) {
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

    /// Changes with any of the Secrets that `class` has in `namespace`.
    pub(super) fn digest(
        &self,
        class: &ObjectName,
        namespace: &ObjectName,
    ) -> Result<String, Notice> {
        let is_own = |it: &Labelled| label(it.metadata(), CLASS) == Some(class.as_str());
        let secrets = self.whole(namespace)?.select_in(namespace.as_str(), is_own);
        Ok(digest(secrets.iter().map(|(_, secret)| secret.version())))
    }

    pub(super) fn candidates(&self, query: &Query) -> Result<Vec<(Key, Arc<Labelled>)>, Notice> {
        let secrets = self.whole(&query.namespace)?;
        Ok(secrets.select_in(query.namespace.as_str(), |secret| {
            query.matches(secret.metadata())
        }))
    }

    /// The watch, if it has all labelled Secrets of `namespace`.
    fn whole(&self, namespace: &ObjectName) -> Result<&Mirror<Labelled>, Notice> {
        let secrets = self.secrets.of(namespace.as_str())?;
        check_listed(secrets.loaded(), "Secrets")?;
        // The Secret that is left out might be the one to choose.
        if let Some(omission) = secrets.omission(&Key::new(namespace, "")) {
            let cause =
                format_args!("a labelled Secret in {namespace} is left out, because {omission}");
            return Err(Notice::new(omission.reason(), cause));
        }
        Ok(secrets)
    }
}
