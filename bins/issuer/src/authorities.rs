//! The CA Secrets that classes name. Each has a watch of its own, so no other Secret is ever read.

use std::{collections::HashMap, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use keyrail_kube::{Key, Mirror};
use keyrail_pki::{
    Authority,
    stored::{self, BadStore},
};
use kube::{Api, Client, runtime::watcher};
use parking_lot::Mutex;

use keyrail_volume::Notice;

use crate::{class::Class, classes::Classes};

pub const NO_SIGNER: &str =
    "it holds no CA that is valid and not yet retired: add a pair 0.ca.crt and 0.ca.key, or set ca.autoGenerate";

/// How long a question waits for a watch that has only just started.
const FIRST_LIST: Duration = Duration::from_millis(500);

/// What a CA Secret holds.
pub struct Store {
    pub authorities: Result<Vec<Authority>, BadStore>,
    pub is_legacy: bool,
}

impl Store {
    pub fn read(data: &stored::Data) -> Self {
        Self { authorities: stored::read(data), is_legacy: stored::is_legacy(data) }
    }
}

pub fn data_of(secret: &Secret) -> stored::Data {
    secret.data.iter().flatten().map(|(entry, value)| (entry.clone(), value.0.clone())).collect()
}

pub struct Authorities {
    client: Client,
    watches: Mutex<HashMap<Key, Arc<Mirror<Store>>>>,
}

impl Authorities {
    pub fn new(client: Client) -> Self {
        Self { client, watches: Mutex::default() }
    }

    /// The Secret's content, or `None` if it does not exist. An error says why that is not known.
    pub fn peek(&self, secret: &Key) -> Result<Option<Arc<Store>>, String> {
        let watch = self.watch(secret);
        watch.loaded().cause().map_or_else(|| Ok(watch.get(secret)), Err)
    }

    /// The class's CA Secret, or the cause to wait for.
    pub fn known_of(&self, class: &Class) -> Result<Arc<Store>, Notice> {
        let absent = if class.ca.is_generated {
            "it does not exist yet. The issuer creates it; if this lasts, check that its namespace exists"
        } else {
            "it does not exist: create it, or set ca.autoGenerate"
        };
        let store = self
            .peek(&class.ca.secret)
            .map_err(|cause| ca_notice(class, format_args!("it cannot be read ({cause})")))?;
        store.ok_or_else(|| ca_notice(class, absent))
    }

    pub async fn of(&self, class: &Class) -> Result<Arc<Store>, Notice> {
        let _ = tokio::time::timeout(FIRST_LIST, self.watch(&class.ca.secret).until_loaded()).await;
        self.known_of(class)
    }

    /// Keeps exactly the watches that classes need, so that a first mount finds its CA in memory.
    pub async fn follow(&self, classes: &Classes) {
        let mut changes = classes.changes();
        loop {
            let needed =
                classes.usable().into_iter().map(|class| (class.ca.secret.clone(), self.watch(&class.ca.secret)));
            let needed = needed.collect();
            *self.watches.lock() = needed;
            changes.any().await;
        }
    }

    fn watch(&self, secret: &Key) -> Arc<Mirror<Store>> {
        let start = || {
            let api = Api::<Secret>::namespaced(self.client.clone(), &secret.namespace);
            let by_name = watcher::Config::default().fields(&format!("metadata.name={}", secret.name));
            Arc::new(Mirror::start(format!("Secret {secret}"), api, by_name, |secret| {
                Some(Store::read(&data_of(&secret)))
            }))
        };
        self.watches.lock().entry(secret.clone()).or_insert_with(start).clone()
    }
}

pub fn ca_notice(class: &Class, cause: impl std::fmt::Display) -> Notice {
    let (secret, name) = (&class.ca.secret, &class.name);
    Notice::new("WaitingForCa", format_args!("waiting for Secret {secret}, the CA of SecretClass {name}: {cause}"))
}
