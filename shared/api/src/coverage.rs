//! Why a node lacks a driver or a provider: which DaemonSet should bring it, and what keeps that away.

mod placement;
#[cfg(test)]
mod tests;

use std::fmt;

use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Taint};
use kube::ResourceExt;
pub use placement::{NodeFacts, Placement};

/// A node may be registered with this taint. It is lifted once Keyrail's drivers are in the node's CSINode.
pub const STARTUP_TAINT: &str = "keyrail.dev/not-ready";
/// On a DaemonSet whose name and images do not say which provider it runs.
pub const PROVIDER_LABEL: &str = "keyrail.dev/provider";

/// The DaemonSet controller tolerates these by itself, or they pass.
const PASSING_TAINTS: [&str; 7] = [
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
    "node.kubernetes.io/disk-pressure",
    "node.kubernetes.io/memory-pressure",
    "node.kubernetes.io/pid-pressure",
    "node.kubernetes.io/unschedulable",
    "node.kubernetes.io/network-unavailable",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need<'a> {
    Driver(&'a str),
    Provider(&'a str),
}

/// A DaemonSet that brings a CSI driver or a provider to nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct Supplier {
    /// With its namespace.
    pub name: String,
    role: Role,
    placement: Placement,
}

#[derive(Clone, Debug, PartialEq)]
enum Role {
    /// With its host paths, among which is each driver's directory.
    Drivers(Vec<String>),
    Provider(String),
    /// With its name and its images, in which the provider's name is looked for.
    SomeProvider(Vec<String>),
}

impl Supplier {
    /// It is known by the host directories that it mounts.
    pub fn of(set: &DaemonSet) -> Option<Self> {
        let pod = set.spec.as_ref()?.template.spec.as_ref()?;
        let paths = pod
            .volumes
            .iter()
            .flatten()
            .filter_map(|volume| volume.host_path.as_ref());
        let paths: Vec<_> = paths
            .map(|host| host.path.trim_end_matches('/').to_owned())
            .collect();
        let role = if let Some(provider) = set.labels().get(PROVIDER_LABEL) {
            Role::Provider(provider.clone())
        } else if paths.iter().any(|path| path.ends_with("/plugins_registry")) {
            Role::Drivers(paths)
        } else if paths
            .iter()
            .any(|path| path.ends_with("secrets-store-csi-providers"))
        {
            // Without the registry, whose host often names a cloud.
            let images = pod
                .containers
                .iter()
                .filter_map(|container| container.image.as_ref()?.rsplit('/').next());
            Role::SomeProvider(images.chain([set.name_any().as_str()]).map(words).collect())
        } else {
            return None;
        };
        let placement = Placement::new(
            pod.node_selector.clone().unwrap_or_default(),
            pod.affinity
                .as_ref()
                .and_then(|affinity| affinity.node_affinity.clone()),
            pod.tolerations.clone().unwrap_or_default(),
        );
        Some(Self {
            name: format!("{}/{}", set.namespace()?, set.name_any()),
            role,
            placement,
        })
    }

    pub fn is_provider(&self) -> bool {
        !matches!(self.role, Role::Drivers(_))
    }

    pub fn supplies(&self, need: Need<'_>) -> bool {
        match (&self.role, need) {
            (Role::Drivers(paths), Need::Driver(name)) => {
                paths.iter().any(|it| it.rsplit('/').next() == Some(name))
            }
            (Role::Provider(own), Need::Provider(name)) => own == name,
            (Role::SomeProvider(texts), Need::Provider(name)) => {
                texts.iter().any(|text| text.contains(&words(name)))
            }
            _ => false,
        }
    }
}

/// `text` with a `-` around each word, so that only whole words match.
fn words(text: &str) -> String {
    format!(
        "-{}-",
        text.to_ascii_lowercase()
            .replace(|c: char| !c.is_ascii_alphanumeric(), "-")
    )
}

/// Why a node lacks something. It prints as the cause and the fix.
#[derive(Clone, Debug, PartialEq)]
pub enum Gap {
    NotAnswering {
        daemon_set: String,
    },
    Untolerated {
        daemon_set: String,
        taints: Vec<Taint>,
    },
    NotSelected {
        daemon_set: String,
    },
    NoDaemonSet,
}

/// The gap of the DaemonSet that comes closest to running on `node`.
pub fn explain<'a>(
    need: Need<'_>,
    node: &NodeFacts,
    suppliers: impl IntoIterator<Item = &'a Supplier>,
) -> Gap {
    let gaps = suppliers
        .into_iter()
        .filter(|supplier| supplier.supplies(need))
        .map(|supplier| {
            let (daemon_set, placement) = (supplier.name.clone(), &supplier.placement);
            let taints = placement
                .untolerated(node)
                .filter(|taint| !PASSING_TAINTS.contains(&taint.key.as_str()));
            let taints: Vec<_> = taints.cloned().collect();
            let (distance, gap) = match (placement.selects(node), taints.is_empty()) {
                (true, true) => (0, Gap::NotAnswering { daemon_set }),
                (true, false) => (1, Gap::Untolerated { daemon_set, taints }),
                (false, _) => (2, Gap::NotSelected { daemon_set }),
            };
            ((distance, &supplier.name), gap)
        });
    gaps.min_by_key(|(rank, _)| *rank)
        .map_or(Gap::NoDaemonSet, |(_, gap)| gap)
}

impl fmt::Display for Need<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Driver(name) => write!(f, "driver {name}"),
            Self::Provider(name) => write!(f, "provider {name}"),
        }
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotAnswering { daemon_set } => {
                write!(
                    f,
                    "DaemonSet {daemon_set} may run there, so check its Pod on that node"
                )
            }
            Self::Untolerated { daemon_set, taints } => {
                let (names, tolerations): (Vec<_>, Vec<_>) = taints.iter().map(spell).unzip();
                let (names, tolerations) = (names.join(" or "), tolerations.join(", "));
                write!(
                    f,
                    "DaemonSet {daemon_set} does not tolerate the taint {names}. Add to its tolerations: {tolerations}"
                )
            }
            Self::NotSelected { daemon_set } => {
                write!(
                    f,
                    "the nodeSelector or node affinity of DaemonSet {daemon_set} leaves that node out: widen it"
                )
            }
            Self::NoDaemonSet => {
                write!(
                    f,
                    "no DaemonSet is known to bring it: install one, or give a provider's the label {PROVIDER_LABEL}=<its name>"
                )
            }
        }
    }
}

/// A taint as kubectl writes it, and the toleration for it in YAML.
fn spell(
    Taint {
        key, value, effect, ..
    }: &Taint,
) -> (String, String) {
    match value.as_deref().filter(|value| !value.is_empty()) {
        Some(value) => (
            format!("{key}={value}:{effect}"),
            format!("{{key: {key:?}, value: {value:?}, effect: {effect}}}"),
        ),
        None => (
            format!("{key}:{effect}"),
            format!("{{key: {key:?}, operator: Exists, effect: {effect}}}"),
        ),
    }
}
