//! The part of a Pod that says which containers run, and what they mount.

use std::collections::{HashMap, HashSet};

use k8s_openapi::{
    api::core::v1::{ContainerStateRunning, ExecAction},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use serde::Deserialize;

use super::PodView;
use crate::pod::{Container, Mount, Run};

/// In characters.
const LONGEST_PROBES: usize = 8192;

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    name: String,
    #[serde(rename = "containerID")]
    container_id: String,
    ready: bool,
    state: State,
    last_state: State,
}

#[derive(Clone, Default, Deserialize)]
struct State {
    running: Option<ContainerStateRunning>,
    terminated: Option<Terminated>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Terminated {
    finished_at: Option<Time>,
}

#[derive(Clone, Deserialize)]
pub struct Probe {
    exec: Option<ExecAction>,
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

    /// Those that mount any of `ours`. A signal may be meant for another.
    pub(super) fn containers(&self, ours: &HashSet<&str>, asks_for_signal: bool) -> Vec<Container> {
        let sidecars = self
            .spec
            .init_containers
            .iter()
            .filter(|it| it.restart_policy.as_deref() == Some("Always"));
        let statuses = self
            .status
            .init_container_statuses
            .iter()
            .chain(&self.status.container_statuses);
        let statuses: HashMap<_, _> = statuses.map(|it| (&it.name, it)).collect();
        let container = |it: &super::Container| {
            let (status, mounts) = (statuses.get(&it.name), it.volume_mounts.iter());
            let probes = it.probe_commands();
            let mount = |mount: &super::Mount| Mount {
                volume: mount.name.clone(),
                is_sub_path: mount.is_sub_path(),
                is_probed: names_path(&probes, &mount.mount_path),
            };
            Container {
                name: it.name.clone(),
                mounts: mounts
                    .filter(|it| ours.contains(&*it.name))
                    .map(mount)
                    .collect(),
                run: status.and_then(|it| it.run()),
                is_ready: status.is_some_and(|it| it.ready),
                proves_readiness: it.readiness_probe.is_some() || it.startup_probe.is_some(),
                last_end: status.and_then(|it| it.last_end()),
            }
        };
        let all = sidecars.chain(&self.spec.containers).map(container);
        all.filter(|it| asks_for_signal || !it.mounts.is_empty())
            .collect()
    }
}

impl super::Container {
    /// The commands of the probes that run for as long as it does, as one text. A tenant chooses
    /// their size, and each mount is looked for in them.
    fn probe_commands(&self) -> String {
        let probes = self.liveness_probe.iter().chain(&self.readiness_probe);
        let words = probes.flat_map(|it| it.exec.iter().flat_map(|it| it.command.iter().flatten()));
        let text = words.flat_map(|word| word.chars().chain([' ']));
        text.take(LONGEST_PROBES).collect()
    }
}

/// Whether `commands` has `path`, and not just the start or end of another name.
fn names_path(commands: &str, path: &str) -> bool {
    let path = path.trim_end_matches('/');
    let is_of_name = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    !path.is_empty()
        && commands.match_indices(path).any(|(start, _)| {
            !commands[..start].ends_with(is_of_name)
                && !commands[start + path.len()..].starts_with(is_of_name)
        })
}

impl super::Mount {
    fn is_sub_path(&self) -> bool {
        !(self.sub_path.is_empty() && self.sub_path_expr.is_empty())
    }
}

impl ContainerStatus {
    fn last_end(&self) -> Option<Timestamp> {
        let ended = self.state.terminated.as_ref();
        Some(
            ended
                .or(self.last_state.terminated.as_ref())?
                .finished_at
                .as_ref()?
                .0,
        )
    }

    fn run(&self) -> Option<Run> {
        Some(Run {
            id: self.container_id.split_once("://")?.1.to_owned(),
            started_at: self.state.running.as_ref()?.started_at.as_ref()?.0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probe_names_a_mount_only_by_its_whole_path() {
        for (commands, path, expected) in [
            ("curl --cacert /tls/ca.crt https://localhost ", "/tls", true),
            ("sh -c check --key=/etc/tls/tls.key ", "/etc/tls/", true),
            ("sh -c cd /tls && check ", "/tls", true),
            ("curl https://localhost/tls ", "/tls", false),
            ("cat /tls-state/ready ", "/tls", false),
            ("pg_isready ", "", false),
        ] {
            assert_eq!(names_path(commands, path), expected, "{commands}");
        }
    }
}
