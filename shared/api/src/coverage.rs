//! Why a node lacks a CSI driver or a Secrets Store provider: which DaemonSet should run it there,
//! and what keeps that DaemonSet off the node.

mod placement;
#[cfg(test)]
mod tests;

use std::fmt;

use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Taint};
use kube::ResourceExt;
pub use placement::{NodeFacts, Placement};

/// A node may be registered with this taint. It is lifted once Keyrail's drivers are in the node's
/// CSINode.
pub const STARTUP_TAINT: &str = "keyrail.dev/not-ready";
/// The same, under the prefix by which cluster-autoscaler knows that a taint will pass.
pub const AUTOSCALER_STARTUP_TAINT: &str =
    "startup-taint.cluster-autoscaler.kubernetes.io/keyrail-not-ready";
/// A label that names a DaemonSet's provider, for when its name and images do not.
pub const PROVIDER_LABEL: &str = "keyrail.dev/provider";

/// Taints that explain no gap: the DaemonSet controller tolerates them, or they are temporary.
const PASSING_TAINTS: [&str; 7] = [
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
    "node.kubernetes.io/disk-pressure",
    "node.kubernetes.io/memory-pressure",
    "node.kubernetes.io/pid-pressure",
    "node.kubernetes.io/unschedulable",
    "node.kubernetes.io/network-unavailable",
];

/// Whether it is [`STARTUP_TAINT`] or [`AUTOSCALER_STARTUP_TAINT`].
pub fn is_startup_taint(taint: &Taint) -> bool {
    [STARTUP_TAINT, AUTOSCALER_STARTUP_TAINT].contains(&taint.key.as_str())
}

/// Something that must run on a node before a volume can be mounted there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need<'a> {
    /// The CSI driver of this name.
    Driver(&'a str),
    /// The Secrets Store provider of this name.
    Provider(&'a str),
}

/// A DaemonSet that brings a CSI driver or a provider to nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct Supplier {
    /// The DaemonSet, as `<namespace>/<name>`.
    pub name: String,
    role: Role,
    placement: Placement,
}

#[derive(Clone, Debug, PartialEq)]
enum Role {
    /// It runs CSI drivers. These are its host paths, which include each driver's directory.
    Drivers(Vec<String>),
    /// It runs the provider that its label names.
    Provider(String),
    /// It runs some provider. These are its name and images, to search for the provider's name.
    SomeProvider(Vec<String>),
}

impl Supplier {
    /// Recognizes a supplier by [`PROVIDER_LABEL`] or by its host paths. `None` for any other.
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

    /// About how many bytes it takes.
    pub fn weight(&self) -> usize {
        let texts = match &self.role {
            Role::Drivers(texts) | Role::SomeProvider(texts) => texts,
            Role::Provider(name) => std::slice::from_ref(name),
        };
        keyrail_fair::weight::of_strings(texts) + self.placement.weight()
    }

    /// Whether it runs a Secrets Store provider, and not a CSI driver.
    pub fn is_provider(&self) -> bool {
        !matches!(self.role, Role::Drivers(_))
    }

    /// Whether its node selector and required affinity take in `node`.
    pub fn selects(&self, node: &NodeFacts) -> bool {
        self.placement.selects(node)
    }

    /// Whether it runs the driver or provider that is needed.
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
    /// The DaemonSet may run on the node, so its Pod there is missing or unhealthy.
    NotAnswering {
        /// The DaemonSet, as `<namespace>/<name>`.
        daemon_set: String,
    },
    /// The node has taints that the DaemonSet does not tolerate.
    Untolerated {
        /// The DaemonSet, as `<namespace>/<name>`.
        daemon_set: String,
        /// The taints that keep it off the node.
        taints: Vec<Taint>,
    },
    /// The DaemonSet's node selector or affinity leaves the node out.
    NotSelected {
        /// The DaemonSet, as `<namespace>/<name>`.
        daemon_set: String,
    },
    /// No known DaemonSet supplies it.
    NoDaemonSet,
}

/// Why `node` lacks `need`, judged by the supplier that comes closest to running there.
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
