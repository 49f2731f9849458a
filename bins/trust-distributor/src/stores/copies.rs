//! The ConfigMaps that stores own: a watch of them, and the writes to them.

use std::sync::Arc;

use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::OwnerReference};
use keyrail_api::cluster_trust_store::{ClusterTrustStore, LABEL};
use keyrail_kube::{CallError, Changes, Key, Mirror, Quota, call, save};
use keyrail_volume::{Notice, Reason};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ObjectMeta, Preconditions},
    runtime::watcher,
};

use super::{content::Content, plan::Write};

/// Room for about 3,000. A tenant can put our label on any number.
const QUOTA: Quota<Stored> = Quota {
    mib_per_namespace: 1,
    weigh: |_| 128,
};

/// A ConfigMap that belongs to the store of its name.
#[derive(Clone, Debug)]
pub struct Stored {
    /// That store's UID, unless the reference is missing.
    pub owner: Option<String>,
    pub digest: Vec<u8>,
}

impl Stored {
    fn of(config_map: ConfigMap) -> Option<Self> {
        is_ours(&config_map.metadata).then(|| Self {
            owner: controller(&config_map.metadata).map(|it| it.uid.clone()),
            digest: Content::of(config_map).digest(),
        })
    }
}

pub enum NotWritten {
    /// The cache was behind. The next round knows better.
    Outdated,
    Obstacle(Notice),
}

impl From<CallError> for NotWritten {
    fn from(error: CallError) -> Self {
        match error.is_conflict() || error.is_not_found() {
            true => Self::Outdated,
            false => Self::Obstacle(Notice::new(Reason::WriteFailed, error)),
        }
    }
}

pub struct Copies {
    client: Client,
    mirror: Mirror<Stored>,
}

impl Copies {
    pub fn watch(client: &Client) -> Self {
        let (api, labelled) = (
            Api::all(client.clone()),
            watcher::Config::default().labels(LABEL),
        );
        Self {
            client: client.clone(),
            mirror: Mirror::with_quota("trust ConfigMaps", api, labelled, QUOTA, Stored::of),
        }
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Stored>> {
        self.mirror.get(key)
    }

    pub fn changes(&self) -> Changes {
        self.mirror.changes()
    }

    pub async fn until_loaded(&self) {
        self.mirror.until_loaded().await;
    }

    /// It reads first, since the watch shows only what has our label. Each write names the version
    /// that was judged to be ours, so it can hit no other.
    pub async fn write(&self, store: &ClusterTrustStore, write: &Write) -> Result<(), NotWritten> {
        let api = Api::<ConfigMap>::namespaced(self.client.clone(), write.namespace.as_str());
        let found = call(api.get_opt(&store.name_any())).await?;
        if found.as_ref().is_some_and(|it| !is_ours(&it.metadata)) {
            return Err(NotWritten::Obstacle(Notice::new(
                Reason::NotOwned,
                "another ConfigMap has that name: delete it, or take the namespace out of the selector",
            )));
        }
        match (&write.content, found) {
            (Some(content), found) => {
                let wanted = filled(found.clone().unwrap_or_default(), store, content);
                if found.as_ref() == Some(&wanted) {
                    return Err(NotWritten::Outdated);
                }
                save(&api, &wanted).await?;
            }
            // A tenant's finalizer can keep it for ever.
            (None, Some(found)) if found.metadata.deletion_timestamp.is_some() => {
                return Err(NotWritten::Outdated);
            }
            (None, Some(found)) => {
                let same = Preconditions {
                    resource_version: found.resource_version(),
                    uid: found.uid(),
                };
                call(api.delete(
                    &found.name_any(),
                    &DeleteParams::default().preconditions(same),
                ))
                .await?;
            }
            (None, None) => return Err(NotWritten::Outdated),
        }
        Ok(())
    }
}

fn controller(metadata: &ObjectMeta) -> Option<&OwnerReference> {
    let mut owners = metadata.owner_references.iter().flatten();
    owners.find(|it| it.controller == Some(true))
}

/// Whether a ConfigMap belongs to the store of its name. A restore from a backup drops owner
/// references, or changes their owners' UIDs, and keeps labels.
fn is_ours(metadata: &ObjectMeta) -> bool {
    match controller(metadata) {
        Some(owner) => {
            owner.kind == ClusterTrustStore::kind(&())
                && Some(&owner.name) == metadata.name.as_ref()
        }
        None => metadata
            .labels
            .as_ref()
            .is_some_and(|it| it.contains_key(LABEL)),
    }
}

/// It keeps the labels, annotations and owners that others have added.
fn filled(mut config_map: ConfigMap, store: &ClusterTrustStore, content: &Content) -> ConfigMap {
    config_map.metadata.name = Some(store.name_any());
    config_map
        .labels_mut()
        .insert(LABEL.to_owned(), "true".to_owned());
    let owners = config_map.owner_references_mut();
    owners.retain(|it| it.controller != Some(true));
    owners.extend(store.controller_owner_ref(&()));
    config_map.data = Some(content.data.clone()).filter(|it| !it.is_empty());
    config_map.binary_data = Some(content.binary_data.clone()).filter(|it| !it.is_empty());
    config_map
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_config_map_is_ours_by_its_controller_or_else_by_our_label() {
        let owner = |kind, name| json!([{"apiVersion": "", "kind": kind, "name": name, "uid": "1", "controller": true}]);
        let label = json!({LABEL: "true"});
        for (labels, owners, expected) in [
            (json!({}), json!([]), false),
            (label.clone(), json!([]), true),
            (json!({}), owner("ClusterTrustStore", "trust"), true),
            (label.clone(), owner("ClusterTrustStore", "other"), false),
            (label, owner("TrustStore", "trust"), false),
        ] {
            let metadata = json!({"name": "trust", "labels": labels, "ownerReferences": owners});
            assert_eq!(
                is_ours(&from_value(metadata.clone()).unwrap()),
                expected,
                "{metadata}"
            );
        }
    }
}
