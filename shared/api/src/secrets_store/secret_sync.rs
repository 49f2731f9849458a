//! SecretSync: a Secret from an outside store, with no Pod.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::Condition;

/// Keeps a Secret of its own name filled from an outside store.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "secret-sync.x-k8s.io",
    version = "v1alpha1",
    kind = "SecretSync",
    status = "SecretSyncStatus",
    namespaced
)]
#[kube(doc = "Keeps a Secret of its own name filled from an outside store.")]
#[kube(
    printcolumn = r#"{"name":"Class","type":"string","jsonPath":".spec.secretProviderClassName"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message","priority":1}"#
)]
#[serde(rename_all = "camelCase")]
pub struct SecretSyncSpec {
    /// The SecretProviderClass, in the same namespace, that says what to fetch.
    #[schemars(length(min = 1, max = 253))]
    pub secret_provider_class_name: String,
    /// The ServiceAccount, in the same namespace, that logs in to the store.
    #[schemars(length(min = 1, max = 253))]
    pub service_account_name: String,
    /// The Secret to write.
    pub secret_object: TargetSecret,
    /// Each new value fetches now.
    #[schemars(length(max = 253))]
    pub force_synchronization: Option<String>,
    /// Accepted, and not used.
    #[schemars(length(max = 253))]
    pub secret_sync_controller_name: Option<String>,
}

/// The Secret of a SecretSync.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TargetSecret {
    /// Its type. Defaults to `Opaque`.
    #[serde(rename = "type")]
    #[schemars(length(max = 253))]
    pub type_: Option<String>,
    /// Its keys, and the file that each comes from. If unset, they are all the files that the class's
    /// `extract` and `templates` make.
    pub data: Option<Vec<TargetKey>>,
    /// Labels to put on it.
    pub labels: Option<BTreeMap<String, String>>,
    /// Annotations to put on it.
    pub annotations: Option<BTreeMap<String, String>>,
}

/// One key of that Secret.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TargetKey {
    /// The file, by the path that it would have in a volume.
    pub source_path: String,
    /// The key that gets the file's content.
    pub target_key: String,
}

/// Whether the Secret is current.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SecretSyncStatus {
    /// `Ready` says whether the last fetch reached the Secret, and if not, why. `SecretUpdated` says the
    /// same, and `SecretCreated` whether the Secret exists.
    pub conditions: Vec<Condition>,
    /// A hash of the settings that the Secret was made by. No value goes into it.
    pub sync_hash: Option<String>,
    /// When the Secret last changed, or came to be current again. A fetch that changes nothing writes
    /// nothing.
    #[schemars(extend("format" = "date-time"))]
    pub last_successful_sync_time: Option<String>,
}

impl SecretSyncStatus {
    /// The condition that is true while the Secret exists.
    pub const CREATED: &str = "SecretCreated";
}

impl SecretSync {
    /// Its condition of this type.
    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status
            .as_ref()?
            .conditions
            .iter()
            .find(|it| it.kind == kind)
    }

    /// Why its Secret is not current, if that is known.
    pub fn fault(&self) -> Option<&Condition> {
        self.condition("Ready").filter(|it| it.status != "True")
    }
}
