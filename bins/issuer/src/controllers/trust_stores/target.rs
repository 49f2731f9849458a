//! The ConfigMaps and Secrets that TrustStores own.

use std::{collections::BTreeMap, fmt, sync::Arc};

use k8s_openapi::{
    ByteString, NamespaceResourceScope,
    api::core::v1::{ConfigMap, Secret},
};
use keyrail_api::trust_store::{TargetKind, TrustStore};
use keyrail_fair::weight;
use keyrail_kube::{CallError, Key, Mirror, Quota, call, save};
use keyrail_volume::{Notice, Reason};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ObjectMeta, Preconditions},
    runtime::watcher,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::access::{SecretAccess, SecretChanges, Secrets};
use crate::{backend::Files, digest::digest, watches::ObjectData};

/// Lets the issuer watch its own outputs, and no other ConfigMap.
const LABEL: &str = "keyrail.dev/trust-store";

type Data = BTreeMap<String, Vec<u8>>;

/// Room for about 10,000.
const QUOTA: Quota<Written> = Quota {
    mib_per_namespace: 4,
    weigh: |it| {
        weight::of_strings([&it.digest, &it.version]) + it.owner.as_ref().map_or(0, String::len)
    },
};

pub struct Wanted {
    data: Data,
    pub digest: String,
    pub warnings: Vec<Notice>,
}

impl Wanted {
    pub fn new(Files { files, warnings }: Files) -> Self {
        let data: Data = files
            .iter()
            .map(|file| (file.name.to_string(), file.bytes.to_vec()))
            .collect();
        Self {
            digest: digest_of(&data),
            data,
            warnings,
        }
    }
}

fn digest_of(data: &Data) -> String {
    digest(data.iter().flat_map(|(key, value)| [key.as_bytes(), value]))
}

struct Written {
    owner: Option<String>,
    digest: String,
    version: String,
}

impl Written {
    fn of(object: impl Into<ObjectData>) -> Option<Self> {
        let contents = object.into();
        Some(Self {
            owner: controller(&contents.metadata),
            digest: digest_of(&contents.data),
            version: contents.version(),
        })
    }
}

fn controller(metadata: &ObjectMeta) -> Option<String> {
    metadata
        .owner_references
        .iter()
        .flatten()
        .find(|owner| owner.controller == Some(true))
        .map(|owner| owner.uid.clone())
}

/// A restore from a backup drops owner references, and keeps labels.
fn belongs_to(target: &ObjectMeta, store: &TrustStore) -> bool {
    match controller(target) {
        None => target
            .labels
            .as_ref()
            .is_some_and(|labels| labels.contains_key(LABEL)),
        owner => owner == store.uid(),
    }
}

trait Target:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + Default
    + Serialize
    + DeserializeOwned
    + fmt::Debug
{
    fn fill(&mut self, data: &Data);
}

impl Target for Secret {
    fn fill(&mut self, data: &Data) {
        self.data = Some(
            data.iter()
                .map(|(key, value)| (key.clone(), ByteString(value.clone())))
                .collect(),
        );
    }
}

impl Target for ConfigMap {
    fn fill(&mut self, data: &Data) {
        (self.data, self.binary_data) = (None, None);
        for (key, value) in data {
            match String::from_utf8(value.clone()) {
                Ok(text) => drop(self.data.get_or_insert_default().insert(key.clone(), text)),
                Err(_) => drop(
                    self.binary_data
                        .get_or_insert_default()
                        .insert(key.clone(), ByteString(value.clone())),
                ),
            }
        }
    }
}

pub struct Targets {
    client: Client,
    access: SecretAccess,
    secrets: Secrets<Written>,
    config_maps: Mirror<Written>,
}

impl Targets {
    pub fn watch(client: &Client, access: &SecretAccess) -> Self {
        let labelled = watcher::Config::default().labels(LABEL);
        Self {
            client: client.clone(),
            access: access.clone(),
            secrets: access.watch("trust Secrets", client, &labelled, QUOTA, Written::of),
            config_maps: Mirror::with_quota(
                "trust ConfigMaps",
                Api::<ConfigMap>::all(client.clone()),
                labelled,
                QUOTA,
                Written::of,
            ),
        }
    }

    pub async fn until_loaded(&self) {
        tokio::join!(self.secrets.until_loaded(), self.config_maps.until_loaded());
    }

    pub fn changes(&self) -> SecretChanges {
        self.secrets.changes().and(self.config_maps.changes())
    }

    /// Whether the TrustStore has exactly the target that it should.
    pub fn is_current(&self, key: &Key, store: &TrustStore, digest: &str) -> bool {
        let [secret, config_map] = self.written(key).map(|it| {
            it.filter(|it| it.owner == store.uid())
                .map(|it| it.digest == digest)
        });
        match store.spec.target_kind {
            TargetKind::Secret => (secret, config_map) == (Some(true), None),
            TargetKind::ConfigMap => (config_map, secret) == (Some(true), None),
        }
    }

    pub fn versions(&self, key: &Key) -> String {
        self.written(key)
            .map(|it| it.map(|it| it.version.clone()).unwrap_or_default())
            .join(" ")
    }

    fn written(&self, key: &Key) -> [Option<Arc<Written>>; 2] {
        [self.secrets.get(key), self.config_maps.get(key)]
    }

    /// The inner error is for the TrustStore's status, and the outer one is worth another try.
    pub async fn write(
        &self,
        key: &Key,
        store: &TrustStore,
        wanted: &Wanted,
    ) -> Result<Result<(), Notice>, CallError> {
        let secrets = self.access.check(&key.namespace);
        let written = match store.spec.target_kind {
            TargetKind::Secret if secrets.is_err() => return Ok(secrets),
            TargetKind::Secret => self.put::<Secret>(key, store, wanted).await?,
            TargetKind::ConfigMap => self.put::<ConfigMap>(key, store, wanted).await?,
        };
        // What it wrote while it had the other `targetKind`.
        match store.spec.target_kind {
            _ if written.is_err() || secrets.is_err() => {}
            TargetKind::Secret => self.remove::<ConfigMap>(key, store).await?,
            TargetKind::ConfigMap => self.remove::<Secret>(key, store).await?,
        }
        Ok(written)
    }

    async fn put<New: Target + PartialEq>(
        &self,
        key: &Key,
        store: &TrustStore,
        wanted: &Wanted,
    ) -> Result<Result<(), Notice>, CallError> {
        let api = Api::<New>::namespaced(self.client.clone(), &key.namespace);
        let before = call(api.get_opt(&key.name)).await?;
        if before
            .as_ref()
            .is_some_and(|it| !belongs_to(it.meta(), store))
        {
            let message = format!(
                "{} {} exists, and is not this TrustStore's: delete it, or choose another name",
                New::kind(&()),
                key.name
            );
            return Ok(Err(Notice::new(Reason::NotOwned, message)));
        }
        let mut target = before.clone().unwrap_or_default();
        target.meta_mut().name = Some(key.name.clone());
        if controller(target.meta()).is_none() {
            target
                .owner_references_mut()
                .extend(store.controller_owner_ref(&()));
        }
        target
            .labels_mut()
            .insert(LABEL.to_owned(), "true".to_owned());
        target.fill(&wanted.data);
        if before.as_ref() != Some(&target) {
            match save(&api, &target).await {
                Err(
                    error @ CallError::Status {
                        code: 403 | 413 | 422,
                        ..
                    },
                ) => {
                    return Ok(Err(Notice::new(Reason::WriteFailed, error)));
                }
                saved => drop(saved?),
            }
        }
        Ok(Ok(()))
    }

    async fn remove<Old: Target>(&self, key: &Key, store: &TrustStore) -> Result<(), CallError> {
        let api = Api::<Old>::namespaced(self.client.clone(), &key.namespace);
        if let Some(old) = call(api.get_metadata_opt(&key.name))
            .await?
            .filter(|old| belongs_to(&old.metadata, store))
        {
            let same = Preconditions {
                uid: old.uid(),
                resource_version: None,
            };
            call(api.delete(&key.name, &DeleteParams::default().preconditions(same))).await?;
        }
        Ok(())
    }
}
