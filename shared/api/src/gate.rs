//! CreationGate, and the marks that cluster-gate leaves on other objects.

pub mod probe;
pub mod references;
pub mod webhooks;

use std::fmt;

pub use keyrail_issuance::selector::{Expression, Operator, Selector};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::Condition;

/// A namespace opts in with this label, set to [`ENABLED`].
pub const NAMESPACE_LABEL: &str = "keyrail.dev/gate";
/// The value of [`NAMESPACE_LABEL`] that turns the gate on.
pub const ENABLED: &str = "enabled";
/// A `postgresql` opts out with the annotation [`NAMESPACE_LABEL`], set to this.
pub const DISABLED: &str = "disabled";
/// The scheduling gate that keeps a Pod off every node until its needs are met.
pub const SCHEDULING_GATE: &str = "keyrail.dev/needs";
/// The label on a Pod that has the scheduling gate, and on a `postgresql` that is waiting.
pub const HELD_LABEL: &str = "keyrail.dev/held";
/// The Pod condition. While it is false, its message lists what is missing.
pub const POD_CONDITION: &str = "keyrail.dev/NeedsMet";
/// Set on a `postgresql` when its needs are met, because a changed annotation makes its operator
/// act.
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
    /// The kinds of object to check on creation: 1 to 32 namespaced kinds, other than Secret.
    pub kinds: Vec<GroupKind>,
    /// Limits the gate to these namespaces. If empty, it is not limited by name.
    #[serde(default)]
    pub namespaces: Vec<String>,
    /// Limits the gate to namespaces with these labels.
    pub namespace_selector: Option<Selector>,
    /// Limits the gate to objects with these labels.
    pub object_selector: Option<Selector>,
    /// What must exist. Secrets and ConfigMaps are looked for in the object's own namespace.
    pub require: Vec<Requirement>,
    /// What to do while something is missing: `Deny` the creation, allow it and `Warn`, or `Hold`
    /// the Pod unscheduled. Only Pods can be held.
    pub action: Action,
    /// Whether the API server is to `Admit` or `Deny` objects while no cluster-gate answers.
    #[serde(default)]
    pub when_unavailable: WhenUnavailable,
}

/// A kind of object, in any version.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct GroupKind {
    /// The API group, such as `apps`, with no version. Empty for the core group.
    #[serde(default)]
    pub group: String,
    /// The kind, such as `Deployment`.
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

/// An object that must exist.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Requirement {
    /// The kind of the required object.
    pub kind: Kind,
    /// Its name, if that is fixed. Give this or `nameFrom`.
    pub name: Option<String>,
    /// The field of the new object that holds the name, such as `spec.users[*].secretName`. A field
    /// that is absent or empty requires nothing.
    pub name_from: Option<String>,
    /// Keys that the Secret or ConfigMap must have.
    #[serde(default)]
    pub keys: Vec<String>,
}

/// A kind of object that can be required.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[expect(missing_docs, reason = "the variants are the kinds' own names")]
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

/// What a CreationGate does with an object that lacks something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Action {
    /// Refuse to create it.
    Deny,
    /// Create it, with a warning.
    Warn,
    /// Create the Pod, and keep it unscheduled until its needs are met.
    Hold,
}

/// What the API server does with a covered object while no cluster-gate answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum WhenUnavailable {
    /// Create it unchecked.
    #[default]
    Admit,
    /// Refuse to create it.
    Deny,
}

/// Whether the gate is in force, and what it is blocking.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CreationGateStatus {
    /// The condition `Ready` says whether the gate is in force, and if not, why.
    pub conditions: Vec<Condition>,
    /// Held Pods, or the objects that were denied or warned in the last hour and still lack
    /// something. At most 50.
    pub blocked: Vec<Blocked>,
    /// How many objects are blocked, including held Pods that `blocked` has no room for.
    pub blocked_count: i32,
}

/// An object that lacks something.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Blocked {
    /// The blocked object's kind.
    pub kind: String,
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// What it lacks, for people to read.
    pub message: String,
    /// What it lacks, one entry for each object or key. A long list may be cut short.
    pub missing: Vec<Need>,
    /// When its creation was last tried. Unset for a held Pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tried_at: Option<String>,
    /// The `metadata.generation` of the CreationGate that it was checked against.
    pub observed_generation: i64,
}

/// An object, or one key of it, that another object needs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Need {
    /// The kind of the needed object.
    pub kind: Kind,
    /// Its name as it was referred to, which may not be a valid name.
    pub name: String,
    /// The key that the Secret or ConfigMap must have. Unset if it only has to exist.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// What refers to it, such as `volume tls`.
    pub needed_by: String,
    /// Another namespace in which the object may be instead. Never set for a Secret.
    #[serde(skip)]
    pub or_in: Option<String>,
    /// What it must be good for.
    #[serde(skip)]
    pub purpose: Purpose,
}

/// What an object is needed for, where that asks more than that it exists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Purpose {
    /// Nothing special.
    #[default]
    Any,
    /// A SecretClass must sign Pod certificates.
    Signer,
    /// A socket names no SecretClass, and only the issuer knows which is the default.
    DefaultSocket,
    /// A key must not be in `binaryData`, since the kubelet takes no variable from there.
    Variable,
}

/// How a key of a ConfigMap's `binaryData` is listed among its keys. No key has a colon.
pub fn binary_key(key: &str) -> String {
    format!("binary:{key}")
}

impl Need {
    /// A need for a whole object, with no particular key.
    pub fn new(kind: Kind, name: impl Into<String>, needed_by: impl Into<String>) -> Self {
        Self {
            kind,
            name: name.into(),
            key: None,
            needed_by: needed_by.into(),
            or_in: None,
            purpose: Purpose::Any,
        }
    }

    /// Its key, if the object lacks that. `has` knows the object's keys, as [`binary_key`] says.
    pub fn missing_key(&self, has: impl Fn(&str) -> bool) -> Option<&str> {
        let may_be_binary = self.purpose != Purpose::Variable;
        let is_there = |key: &&str| has(key) || (may_be_binary && has(&binary_key(key)));
        self.key.as_deref().filter(|key| !is_there(key))
    }

    /// One need for each of `keys`, or just this one if there are none.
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
