//! What Keyrail needs to know of a Pod.

mod view;

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::api::core::v1::ObjectReference;
use keyrail_volume::{
    ObjectName, PodId, keys,
    options::{BadOption, BadOptions, Options, RawOptions},
};
pub use view::PodView;

/// Stackable's commons-operator evicts a Pod at the earliest time under a key that starts with this.
pub const RESTART_ANNOTATION: &str = "restarter.stackable.tech/expires-at.";

/// Written after a mount that had to wait, because any change wakes a kubelet that has paused the Pod's sync.
pub const MOUNTED_ANNOTATION: &str = "keyrail.dev/mounted-at";

/// A Pod that has Keyrail volumes.
#[derive(Clone, Debug, PartialEq)]
pub struct PodFacts {
    pub id: PodId,
    pub node: Option<ObjectName>,
    pub service_account: String,
    pub subdomain: Option<String>,
    pub ips: Vec<IpAddr>,
    pub is_deleting: bool,
    /// It has succeeded or failed, and will not run again.
    pub is_finished: bool,
    /// A node made it up from a static Pod.
    pub is_mirror: bool,
    pub volumes: Vec<PodVolume>,
    /// The claim of each volume that has one, as a listener volume does.
    pub claims: BTreeMap<ObjectName, String>,
    /// Only those that csi-node writes.
    pub annotations: BTreeMap<String, String>,
    /// Whether it has any at all.
    pub has_annotations: bool,
    /// Its volumes from outside stores, if it has any.
    pub outside: Option<Box<crate::store::Consumer>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PodVolume {
    pub name: ObjectName,
    pub is_inline: bool,
    pub options: RawOptions,
    /// A container that mounts it and, by the Pod's spec, is neither root nor in a group that may read it.
    pub locked_out_container: Option<String>,
}

impl PodFacts {
    pub fn volume(&self, name: &ObjectName) -> Option<&PodVolume> {
        self.volumes.iter().find(|volume| volume.name == *name)
    }

    /// The options of `volume`, checked against the rest of the Pod.
    pub fn options(&self, volume: &PodVolume) -> Result<Options, BadOptions> {
        let options = Options::parse(&volume.options)?;
        let Some(unknown) = options
            .listener_volumes()
            .find(|name| !self.claims.contains_key(name))
        else {
            return Ok(options);
        };
        let fix = format!(
            "the Pod has no ephemeral or persistentVolumeClaim volume {unknown}: name its listener volume"
        );
        Err(BadOptions(vec![BadOption::value(
            keys::SCOPE,
            format_args!("listener-volume={unknown}"),
            fix,
        )]))
    }
}

pub fn reference(pod: &PodId) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".to_owned()),
        kind: Some("Pod".to_owned()),
        namespace: Some(pod.namespace.to_string()),
        name: Some(pod.name.to_string()),
        uid: Some(pod.uid.to_string()),
        ..ObjectReference::default()
    }
}
