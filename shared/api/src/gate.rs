//! CreationGate, and the marks that cluster-gate leaves on other objects.

pub mod references;
mod selector;

use std::fmt;

use kube::CustomResource;
use schemars::JsonSchema;
pub use selector::{Expression, Operator, Selector};
use serde::{Deserialize, Serialize};

use crate::condition::Condition;

/// A namespace opts in with this label, set to [`ENABLED`].
pub const NAMESPACE_LABEL: &str = "keyrail.dev/gate";
pub const ENABLED: &str = "enabled";
pub const SCHEDULING_GATE: &str = "keyrail.dev/needs";
/// On a Pod that has the scheduling gate, and on a `postgresql` whose StatefulSet would be refused.
pub const HELD_LABEL: &str = "keyrail.dev/held";
/// The Pod condition. While it is false, its message lists what is missing.
pub const POD_CONDITION: &str = "keyrail.dev/NeedsMet";
/// Set on a `postgresql` when its needs are met, because a changed annotation makes its operator act.
pub const PROMPTED_ANNOTATION: &str = "keyrail.dev/prompted-at";

/// What must exist before objects of some kinds are created.
#[derive(Clone, Debug, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "keyrail.dev",
    version = "v1alpha1",
    kind = "CreationGate",
    status = "CreationGateStatus"
)]
#[kube(doc = "What must exist before objects of some kinds are created.")]
#[kube(
    printcolumn = r#"{"name":"Action","type":"string","jsonPath":".spec.action"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Blocked","type":"integer","jsonPath":".status.blockedCount"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct CreationGateSpec {
    /// The namespaced kinds that it covers.
    pub kinds: Vec<GroupKind>,
    /// Only these namespaces. All, if there are none.
    #[serde(default)]
    pub namespaces: Vec<String>,
    /// Only namespaces with these labels.
    pub namespace_selector: Option<Selector>,
    /// Only objects with these labels.
    pub object_selector: Option<Selector>,
    /// What must exist. Secrets and ConfigMaps are looked for in the object's own namespace.
    pub require: Vec<Requirement>,
    /// What to do while something is missing. Only Pods can be held.
    pub action: Action,
    /// What the API server does while no cluster-gate answers.
    #[serde(default)]
    pub when_unavailable: WhenUnavailable,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct GroupKind {
    /// Such as `apps`, with no version. Empty for the core group.
    #[serde(default)]
    pub group: String,
    pub kind: String,
}

impl fmt::Display for GroupKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.group.is_empty() {
            f.write_str(&self.kind)
        } else {
            write!(f, "{}.{}", self.kind, self.group)
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Requirement {
    pub kind: Kind,
    /// A fixed name. Give this or `nameFrom`.
    pub name: Option<String>,
    /// The field of the object that holds the name, such as `spec.users[*].secretName`.
    pub name_from: Option<String>,
    /// Keys that the Secret or ConfigMap must have.
    #[serde(default)]
    pub keys: Vec<String>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Kind {
    Secret,
    ConfigMap,
    SecretClass,
    SecretProviderClass,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Action {
    Deny,
    Warn,
    Hold,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum WhenUnavailable {
    #[default]
    Admit,
    Deny,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CreationGateStatus {
    pub conditions: Vec<Condition>,
    /// Held Pods, or the objects that were denied or warned in the last hour and still lack something. At most 50.
    pub blocked: Vec<Blocked>,
    /// Also counts the held Pods that are not listed.
    pub blocked_count: i32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Blocked {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub message: String,
    pub missing: Vec<Need>,
    /// When its creation was tried. A held Pod has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tried_at: Option<String>,
    /// The generation of the CreationGate that this follows from.
    pub observed_generation: i64,
}

/// One thing that an object needs in its own namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Need {
    pub kind: Kind,
    /// As the object gives it, so perhaps no valid name.
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    pub needed_by: String,
    /// Another namespace in which it would do as well. Never set for a Secret.
    #[serde(skip)]
    pub or_in: Option<String>,
}

impl Need {
    pub fn new(kind: Kind, name: impl Into<String>, needed_by: impl Into<String>) -> Self {
        Self {
            kind,
            name: name.into(),
            key: None,
            needed_by: needed_by.into(),
            or_in: None,
        }
    }

    /// A need for each of `keys`, or with none, this one.
    pub fn with_keys<'a>(self, keys: impl IntoIterator<Item = &'a String>) -> Vec<Self> {
        let keyed: Vec<_> = keys
            .into_iter()
            .map(|key| Self {
                key: Some(key.clone()),
                ..self.clone()
            })
            .collect();
        if keyed.is_empty() { vec![self] } else { keyed }
    }
}
