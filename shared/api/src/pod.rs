//! What Keyrail needs to know of a Pod.

mod container;
mod holds;
mod view;

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use k8s_openapi::{api::core::v1::ObjectReference, jiff::Timestamp};
use keyrail_fair::weight;
use keyrail_issuance::{AsWorkload, ClassRules, Workload, is_certain};
use keyrail_volume::{
    Notice, ObjectName, PodId, Reason, keys,
    options::{BadOption, BadOptions, Options, RawOptions, Reload, StoreOptions},
};

pub use container::{Container, Mount, Run};
pub use holds::{HOLDS_ANNOTATION, Holds};
pub use view::PodView;

use crate::socket::SocketVolume;

/// The prefix of the annotations that hold restart times. The restarter evicts the Pod by the
/// earliest of them, and so does Stackable's commons-operator.
pub const RESTART_ANNOTATION: &str = "restarter.stackable.tech/expires-at.";

/// A label or annotation on a Pod or a namespace. With the value `false`, the restarter leaves it
/// alone.
pub const RESTART_SWITCH: &str = "keyrail.dev/restart";
/// Written on a Pod after a mount that had to wait. Any change to the Pod wakes a kubelet that has
/// paused its sync.
pub const MOUNTED_ANNOTATION: &str = "keyrail.dev/mounted-at";

const MOST_MISSPELLINGS: usize = 32;
/// How many of a volume's keys are compared with the options. A tenant chooses their number.
const MOST_KEYS: usize = 128;

/// What Keyrail keeps of a Pod that has Keyrail or Secrets Store volumes.
#[derive(Clone, Debug, PartialEq)]
pub struct PodFacts {
    /// Its namespace, name and UID.
    pub id: PodId,
    /// When it was created, to the second.
    pub created_at: Timestamp,
    /// Its node. `None` until it is scheduled.
    pub node: Option<ObjectName>,
    /// The name of its ServiceAccount.
    pub service_account: String,
    /// Its `spec.hostname`.
    pub hostname: Option<String>,
    /// Its `spec.subdomain`.
    pub subdomain: Option<String>,
    /// Its IP addresses. It has none until its volumes are mounted.
    pub ips: Vec<IpAddr>,
    /// Its `spec.hostNetwork`.
    pub is_on_host_network: bool,
    /// It has a deletion timestamp, though it may still be running.
    pub is_deleting: bool,
    /// It has succeeded or failed, and will not run again.
    pub is_finished: bool,
    /// It is a mirror Pod: a kubelet created it, to show one of its static Pods.
    pub is_mirror: bool,
    /// Its volumes of the driver `secrets.stackable.tech`.
    pub volumes: Vec<PodVolume>,
    /// Those that mount a volume of ours, or all if it asks for a reload signal.
    pub containers: Vec<Container>,
    /// The name of each PersistentVolumeClaim, by volume. Listener volumes are among these.
    pub claims: BTreeMap<ObjectName, String>,
    /// The annotations that csi-node writes or answers. Others are not kept.
    pub annotations: BTreeMap<String, String>,
    /// Whether it has any annotation, including those that are not kept.
    pub has_annotations: bool,
    /// Its Secrets Store volumes, if it has any.
    pub outside: Option<Box<crate::secrets_store::Consumer>>,
    /// Its `podCertificate` sources with a signer of Keyrail's, if it has any.
    pub projected: Option<Box<crate::pod_certificate::Projected>>,
    /// Its volumes of the driver `csi.spiffe.io`.
    pub sockets: Vec<SocketVolume>,
}

/// One Keyrail volume in a Pod's spec.
#[derive(Clone, Debug, PartialEq)]
pub struct PodVolume {
    /// Its name in `spec.volumes`.
    pub name: ObjectName,
    /// True for a `csi` volume, and false for an `ephemeral` claim.
    pub is_inline: bool,
    /// A container that mounts it has been started, which proves that the volume was served.
    pub was_served: bool,
    /// Its options as written. [`PodFacts::options`] parses them.
    pub options: RawOptions,
    /// Its other keys, which have none of the options' prefixes.
    pub strays: Vec<String>,
    /// A container that mounts it and, by the Pod's spec, is neither root nor in a group that may
    /// read it.
    pub locked_out_container: Option<String>,
    /// A container that mounts it, if none of those can read a key whose mode or owner it sets.
    pub keyless_container: Option<String>,
}

impl PodVolume {
    /// Set if, by the Pod's spec, a container cannot open what it needs.
    pub fn unreadable(&self) -> Option<Notice> {
        let cause = match (&self.locked_out_container, &self.keyless_container) {
            (Some(name), _) => format!(
                "container {name} is not root, and cannot read the files: set securityContext.fsGroup on the Pod"
            ),
            (_, Some(name)) => format!(
                "container {name} cannot read the key: set {} to \"0640\", or {} to the container's user",
                keys::KEY_MODE,
                keys::KEY_OWNER
            ),
            _ => return None,
        };
        Some(Notice::new(Reason::UnreadableFiles, cause))
    }

    /// A warning for each key that was meant as an option, and is ignored. Their number is capped.
    pub fn misspellings(&self) -> impl Iterator<Item = Notice> {
        let harmless = self.keys().filter(|key| self.near_miss(key).is_none());
        harmless
            .filter_map(|key| keys::misspelling(key))
            .take(MOST_MISSPELLINGS)
    }

    fn keys(&self) -> impl Iterator<Item = &String> {
        // A claim's annotations may be meant for others. An inline volume's attributes are all ours.
        let strays = self
            .strays
            .iter()
            .filter(|key| self.is_inline || keys::resembles_option(key));
        self.options
            .iter()
            .map(|(key, _)| key)
            .take(MOST_KEYS)
            .chain(strays)
    }

    fn near_miss(&self, key: &str) -> Option<BadOption> {
        let meant = keys::missed_safety_option(key).filter(|meant| !self.options.has(meant))?;
        let key = keys::shown(key).to_owned();
        Some(BadOption::NearMiss { key, meant })
    }
}

impl PodFacts {
    /// The Keyrail volume of this name.
    pub fn volume(&self, name: &ObjectName) -> Option<&PodVolume> {
        self.volumes.iter().find(|volume| volume.name == *name)
    }

    /// Its `podCertificate` sources with a signer of Keyrail's.
    pub fn certificate_sources(&self) -> &[crate::pod_certificate::Source] {
        self.projected.as_ref().map_or(&[], |it| &it.sources)
    }

    /// The volume of the driver `csi.spiffe.io` that has this name.
    pub fn socket(&self, name: &ObjectName) -> Option<&SocketVolume> {
        self.sockets.iter().find(|volume| volume.name == *name)
    }

    /// About how many bytes it takes.
    pub fn weight(&self) -> usize {
        let of_volume = |it: &PodVolume| {
            size_of::<PodVolume>()
                + weight::of_map(it.options.iter())
                + weight::of_strings(&it.strays)
        };
        let claims = self
            .claims
            .iter()
            .map(|(volume, claim)| (volume.as_str(), claim));
        size_of::<Self>()
            + self.volumes.iter().map(of_volume).sum::<usize>()
            + self.sockets.iter().map(SocketVolume::weight).sum::<usize>()
            + self.containers.iter().map(Container::weight).sum::<usize>()
            + weight::of_strings(claims.flat_map(|(volume, claim)| [volume, claim]))
            + weight::of_strings(
                self.annotations
                    .iter()
                    .flat_map(|(key, value)| [key, value]),
            )
            + self
                .outside
                .as_ref()
                .map_or(0, |consumer| consumer.weight())
            + self.projected.as_ref().map_or(0, |it| it.weight())
    }

    /// The options of `volume`, checked against the rest of the Pod.
    pub fn options(&self, volume: &PodVolume) -> Result<Options, BadOptions> {
        let options = Options::parse(&volume.options)?;
        self.check_reload(options.reload.as_ref())?;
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

    /// Like [`Self::options`], for a volume that has no content yet: a near miss of a safety option
    /// is a fault too. A volume in use is still renewed, since its Pod has the key already.
    pub fn options_to_mount(&self, volume: &PodVolume) -> Result<Options, BadOptions> {
        let near_miss = volume.keys().find_map(|key| volume.near_miss(key));
        match (near_miss, self.options(volume)) {
            (None, options) => options,
            (Some(near_miss), options) => {
                let others = options.err().into_iter().flat_map(|faults| faults.0);
                Err(BadOptions([near_miss].into_iter().chain(others).collect()))
            }
        }
    }

    /// The longest lifetime among the certificates that it has from `class`, or is about to get. What
    /// it asks for in vain has no say in how long a CA's rotation takes.
    pub fn longest_lifetime(&self, class: &ClassRules<'_>) -> Duration {
        let is_admitted =
            (class.policy.namespaces).admits(&self.id.namespace, class.namespace_labels);
        let of_volume = |volume: &PodVolume| {
            let options = match volume.was_served {
                true => self.options(volume).ok()?,
                false => is_admitted.then(|| self.options_to_mount(volume).ok())??,
            };
            let is_served =
                || volume.was_served || is_certain(&self.as_workload(), &(&options).into(), class);
            (options.class == *class.name && is_served()).then(|| options.lifetime.wanted())
        };
        let may_have_sources =
            is_admitted || self.projected.as_ref().is_some_and(|it| it.has_started);
        let sources = self.certificate_sources().iter();
        let of_sources = sources
            .filter(|it| may_have_sources && it.class == *class.name)
            .map(|it| it.longest);
        self.volumes
            .iter()
            .filter_map(of_volume)
            .chain(of_sources)
            .max()
            .unwrap_or_default()
    }

    /// The options of the Secrets Store volume of this name, checked against the rest of the Pod.
    pub fn store_options(&self, name: &ObjectName) -> Result<StoreOptions, BadOptions> {
        let mut volumes = self.outside.iter().flat_map(|it| &it.volumes);
        let Some(volume) = volumes.find(|it| it.name == *name) else {
            return Ok(StoreOptions::default());
        };
        let options = StoreOptions::parse(&volume.options)?;
        self.check_reload(options.reload.as_ref()).map(|()| options)
    }

    /// The signal that the volume of this name asks for, whichever driver it has.
    pub fn reload(&self, name: &ObjectName) -> Option<Reload> {
        match self.volume(name) {
            Some(volume) if !volume.options.has(keys::RELOAD_SIGNAL) => None,
            Some(volume) => self.options(volume).ok()?.reload,
            None => self.store_options(name).ok()?.reload,
        }
    }

    /// A container that mounts a part of this volume by `subPath`, and so never sees a renewal.
    pub fn sub_path_container(&self, volume: &ObjectName) -> Option<&Container> {
        self.containers.iter().find(|it| it.has_sub_path_of(volume))
    }

    fn check_reload(&self, reload: Option<&Reload>) -> Result<(), BadOptions> {
        let exists = |name: &str| self.containers.iter().any(|it| it.name == name);
        reload.map_or(Ok(()), |reload| reload.check_containers(exists))
    }
}

impl AsWorkload for PodFacts {
    fn as_workload(&self) -> Workload<'_> {
        Workload {
            pod: &self.id,
            service_account: &self.service_account,
            hostname: self.hostname.as_deref(),
            subdomain: self.subdomain.as_deref(),
            ips: &self.ips,
            is_on_host_network: self.is_on_host_network,
        }
    }
}

/// A reference to the Pod, such as an Event needs.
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
