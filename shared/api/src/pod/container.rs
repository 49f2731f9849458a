//! The containers of a Pod that may miss a renewal, or must be told of one.

use k8s_openapi::jiff::Timestamp;
use keyrail_fair::weight;
use keyrail_volume::{ObjectName, options::Reload};

/// A container that runs for as long as its Pod: an ordinary one, or a sidecar.
#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    /// Its name in the Pod's spec.
    pub name: String,
    /// Its `volumeMounts`.
    pub mounts: Vec<Mount>,
    /// `None` unless it is running.
    pub run: Option<Run>,
    /// The kubelet takes it for ready.
    pub is_ready: bool,
    /// It has a probe that must pass first. Otherwise it is ready as soon as it runs.
    pub proves_readiness: bool,
    /// When it last ended, by the node's clock and rounded down to a second.
    pub last_end: Option<Timestamp>,
}

/// One of a container's `volumeMounts`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    /// The volume's name.
    pub volume: String,
    /// It has a `subPath`, so it keeps the file that it was started with.
    pub is_sub_path: bool,
    /// An exec probe names its path, and so may read its files.
    pub is_probed: bool,
}

/// A container from its start to its end. After a restart it has another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Run {
    /// The runtime's ID for it, without a prefix such as `containerd://`.
    pub id: String,
    /// By the node's clock, rounded down to a second.
    pub started_at: Timestamp,
}

impl Container {
    /// Whether it mounts a part of `volume` by `subPath`.
    pub fn has_sub_path_of(&self, volume: &ObjectName) -> bool {
        self.mounts_of(volume).any(|mount| mount.is_sub_path)
    }

    /// Whether it gets the signal of `volume`'s option `reload`.
    pub fn is_signalled(&self, volume: &ObjectName, reload: &Reload) -> bool {
        match reload.containers.as_slice() {
            [] => self.mounts_of(volume).next().is_some(),
            named => named.iter().any(|name| name.as_str() == self.name),
        }
    }

    /// Its run, if that may have started before `time`.
    pub fn running_since_before(&self, time: Timestamp) -> Option<&Run> {
        self.run.as_ref().filter(|run| run.started_at <= time)
    }

    /// Its mounts of `volume`.
    pub fn mounts_of(&self, volume: &ObjectName) -> impl Iterator<Item = &Mount> {
        self.mounts
            .iter()
            .filter(move |mount| mount.volume == volume.as_str())
    }

    pub(super) fn weight(&self) -> usize {
        let volumes = self.mounts.iter().map(|mount| &mount.volume);
        let id = self.run.as_ref().map(|run| &run.id);
        size_of::<Self>() + weight::of_strings(volumes.chain([&self.name]).chain(id))
    }
}
