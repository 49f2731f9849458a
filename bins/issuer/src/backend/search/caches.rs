//! The Secrets and ConfigMaps that all k8sSearch classes copy from.

use std::{collections::HashMap, sync::Arc};

use keyrail_api::search::{CLASS, Query, label};
use keyrail_kube::{Key, Quota};
use keyrail_runtime::Server;
use keyrail_volume::Notice;
use kube::{Client, runtime::watcher};

use super::labelled::{self, Labelled};
use crate::{
    access::{SecretAccess, Secrets},
    listed::check_listed,
    watches::{ObjectData, Watches},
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
    pub fn start(server: &Server, client: &Client, access: &SecretAccess) -> Self {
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
            trust: Watches::new(client, access, |contents| contents),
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

    pub(super) fn candidates(&self, query: &Query) -> Result<Vec<(Key, Arc<Labelled>)>, Notice> {
        let secrets = self.secrets.of(query.namespace.as_str())?;
        check_listed(secrets.loaded(), "Secrets")?;
        // The Secret that is left out might be the one to choose.
        if let Some(omission) = secrets.omission(&Key::new(&query.namespace, "")) {
            let cause = format_args!(
                "a labelled Secret in {} is left out, because {omission}",
                query.namespace
            );
            return Err(Notice::new(omission.reason(), cause));
        }
        Ok(secrets.select_in(query.namespace.as_str(), |secret| {
            query.matches(secret.metadata())
        }))
    }
}
