//! The part of a Pod that says which containers run, and what they mount.

use std::collections::{HashMap, HashSet};

use k8s_openapi::api::core::v1::ContainerStateRunning;
use serde::Deserialize;

use super::PodView;
use crate::pod::{Container, Mount, Run};

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ContainerStatus {
    name: String,
    #[serde(rename = "containerID")]
    container_id: String,
    state: State,
}

#[derive(Clone, Default, Deserialize)]
struct State {
    running: Option<ContainerStateRunning>,
}

impl PodView {
    /// The kubelet starts no container before it has mounted every volume that any of them uses.
    pub(super) fn mounted_volumes(&self) -> HashSet<&str> {
        let status = &self.status;
        let mut statuses = status
            .init_container_statuses
            .iter()
            .chain(&status.container_statuses);
        let has_started = matches!(status.phase.as_str(), "Running" | "Succeeded")
            || statuses.any(|it| !it.container_id.is_empty());
        let containers = self
            .spec
            .init_containers
            .iter()
            .chain(&self.spec.containers);
        let mounts = containers
            .filter(|_| has_started)
            .flat_map(|it| &it.volume_mounts);
        mounts.map(|mount| mount.name.as_str()).collect()
    }

    /// Empty for a Pod that asks for no signal, and mounts none of `ours` by `subPath`.
    pub(super) fn containers(&self, ours: &HashSet<&str>, asks_for_signal: bool) -> Vec<Container> {
        let sidecars = self
            .spec
            .init_containers
            .iter()
            .filter(|it| it.restart_policy.as_deref() == Some("Always"));
        let lasting = sidecars.chain(&self.spec.containers);
        let is_ours = |mount: &&super::Mount| ours.contains(mount.name.as_str());
        let mut mounts = lasting
            .clone()
            .flat_map(|it| &it.volume_mounts)
            .filter(is_ours);
        if !asks_for_signal && !mounts.any(super::Mount::is_sub_path) {
            return Vec::new();
        }
        let statuses = self
            .status
            .init_container_statuses
            .iter()
            .chain(&self.status.container_statuses);
        let mut runs: HashMap<_, _> = statuses
            .filter_map(|it| Some((&it.name, it.run()?)))
            .collect();
        let mount = |it: &super::Mount| Mount {
            volume: it.name.clone(),
            is_sub_path: it.is_sub_path(),
        };
        let container = |it: &super::Container| Container {
            name: it.name.clone(),
            mounts: it.volume_mounts.iter().filter(is_ours).map(mount).collect(),
            run: runs.remove(&it.name),
        };
        lasting.map(container).collect()
    }
}

impl super::Mount {
    fn is_sub_path(&self) -> bool {
        !(self.sub_path.is_empty() && self.sub_path_expr.is_empty())
    }
}

impl ContainerStatus {
    fn run(&self) -> Option<Run> {
        Some(Run {
            id: self.container_id.split_once("://")?.1.to_owned(),
            started_at: self.state.running.as_ref()?.started_at.as_ref()?.0,
        })
    }
}
