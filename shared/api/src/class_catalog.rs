//! ClassCatalog: what users who may not read SecretClasses are told of them.
//!
//! A class names the namespaces that may use it, and those of its Secrets. A catalog names none.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::secret_class::{Backend, SearchNamespace, SecretClass};

/// The catalog of the classes that every namespace may use. It is in Keyrail's namespace, and every
/// user may read it.
pub const OPEN: &str = "open";
/// The catalog of the classes whose policy admits the namespace that it is in. A
/// namespace with no such class has none.
pub const GRANTED: &str = "granted";

/// The classes that may be used. The issuer writes this.
#[derive(Clone, Debug, PartialEq, Eq, Hash, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "keyrail.dev",
    version = "v1alpha1",
    kind = "ClassCatalog",
    namespaced
)]
#[kube(
    doc = "SecretClasses that a namespace may use. `kubectl keyrail classes` joins the catalog `granted` of that namespace and the catalog `open` of Keyrail's."
)]
pub struct ClassCatalogSpec {
    /// The classes, ordered by name.
    pub classes: Vec<ClassSummary>,
}

/// One SecretClass, without anything that names a namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ClassSummary {
    /// Its name, for the volume option `secrets.stackable.tech/class`.
    pub name: String,
    /// Its backend, such as `autoTls`.
    pub backend: String,
    /// Whether it can serve volumes.
    pub ready: bool,
    /// The reason of its condition `Ready`, such as `Serving` or `WaitingForCa`. Unset until the
    /// issuer has checked the class.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Whether it is a k8sSearch class that looks for Secrets in the Pod's own namespace.
    #[serde(default)]
    pub searches_pod_namespace: bool,
}

impl From<&SecretClass> for ClassSummary {
    fn from(class: &SecretClass) -> Self {
        let mut conditions = class.status.iter().flat_map(|status| &status.conditions);
        let ready = conditions.find(|condition| condition.kind == "Ready");
        Self {
            name: class.metadata.name.clone().unwrap_or_default(),
            backend: class.spec.backend.name().to_owned(),
            ready: ready.is_some_and(|ready| ready.status == "True"),
            reason: ready.map(|ready| ready.reason.clone()),
            searches_pod_namespace: matches!(
                &class.spec.backend,
                Backend::K8sSearch(search) if search.search_namespace == SearchNamespace::Pod {}
            ),
        }
    }
}
