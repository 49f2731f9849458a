//! Follows each of a Pod's volumes along its steps.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{CSIVolumeSource, Pod};
use keyrail_api::pod::{PodFacts, PodVolume};
use keyrail_volume::DRIVER;
use kube::ResourceExt;

use super::{
    Explanation, Path, claim, class, doubts, files, namespace, node,
    reported::{self, PodEvents},
    signer, socket, steps,
};
use crate::{
    cluster::{Cluster, node_of},
    events::Events,
    output::{Finding, State},
    target::Type,
    volumes::{facts_with_sockets, misdirected_volumes, signed_volumes, store_volumes},
};

/// What the checks of one Pod share.
pub struct Case<'a> {
    pub cluster: &'a Cluster,
    pub pod: &'a Pod,
    pub events: PodEvents,
    /// Whether to spend requests on a volume that is mounted, and has no Event of trouble.
    pub is_thorough: bool,
}

pub async fn explain(cluster: &Cluster, pod: &Pod, is_thorough: bool) -> Explanation {
    let events = Events::of(cluster, &pod.namespace().unwrap_or_default()).await;
    let case = Case {
        cluster,
        pod,
        events: events_of(pod, events.as_ref().ok()),
        is_thorough,
    };
    let mut paths = case.paths().await;
    if let (Err(error), Some(path)) = (events, paths.first_mut()) {
        let detail = format!(
            "faults that only a mount finds are not shown, since the Events cannot be read: {error}"
        );
        let state = if path.stands_at.is_some() {
            State::Warning
        } else {
            State::Unknown
        };
        path.steps.push(Finding::new("events", state, detail));
    }
    Explanation::new(Type::Pod, &pod.metadata, paths)
}

fn events_of(pod: &Pod, all: Option<&Events>) -> PodEvents {
    PodEvents {
        events: all
            .map(|it| it.about("Pod", &pod.metadata))
            .unwrap_or_default(),
        now: Timestamp::now(),
        is_scheduled: node_of(pod).is_some(),
    }
}

/// What is wrong with a running Pod's `podCertificate` sources now. Only Events tell of that.
pub fn signer_troubles(pod: &Pod, events: &Events) -> Vec<String> {
    let events = events_of(pod, Some(events));
    let trouble = |(name, _)| Some(format!("volume {name}: {}", events.trouble(name)?.message));
    signed_volumes(pod)
        .into_iter()
        .filter_map(trouble)
        .collect()
}

impl Case<'_> {
    pub fn describe(&self) -> String {
        let (namespace, name) = (
            self.pod.namespace().unwrap_or_default(),
            self.pod.name_any(),
        );
        format!("kubectl -n {namespace} describe pod {name}")
    }

    async fn paths(&self) -> Vec<Path> {
        let (cluster, pod) = (self.cluster, self.pod);
        if let Some(deleted) = namespace::deleted_at(&pod.metadata) {
            let steps = vec![namespace::pod(cluster, pod).await];
            return vec![Path::new("its deletion".to_owned(), Some(deleted), steps)];
        }
        let gate = Finding::or_unknown("gate", steps::gate(cluster, pod).await);
        let mut paths = Vec::new();
        if let Some(facts) = facts_with_sockets(pod) {
            for volume in &facts.volumes {
                let steps = self.issued_steps(&facts, volume).await;
                let doubts = doubts::of_volume(self, &facts, volume).await;
                paths.push(self.path_with(volume.name.as_str(), &gate, steps, doubts));
            }
            for volume in &facts.sockets {
                let steps = socket::steps(self, &facts, volume).await;
                paths.push(self.volume_path(volume.name.as_str(), &gate, steps));
            }
        }
        for (name, volume) in store_volumes(pod) {
            let steps = self.store_steps(volume).await;
            paths.push(self.volume_path(name, &gate, steps));
        }
        for (name, class) in signed_volumes(pod) {
            let steps = signer::steps(self, name, &class).await;
            paths.push(self.volume_path(name, &gate, steps));
        }
        for (name, mistake) in misdirected_volumes(pod) {
            let step = Finding::stuck("options", mistake, steps::edit(pod));
            paths.push(self.volume_path(name, &gate, vec![step]));
        }
        match paths.first_mut() {
            Some(first) => first.steps.extend(self.events.advice(None)),
            None => {
                let of = "with no Keyrail volume, it".to_owned();
                paths.push(Path::new(of, self.since(), vec![gate]));
            }
        }

        let mut steps = paths.iter().flat_map(|path| &path.steps);
        if !files::is_mounted(pod) && steps.all(|step| step.state != State::Stuck) {
            paths.extend(self.events.failed_mount().map(|event| {
                let step = Finding::stuck("files", &event.message, self.describe());
                Path {
                    reported_at: Some(event.time),
                    ..Path::new("its mounts".to_owned(), self.since(), vec![step])
                }
            }));
        }
        if paths.iter().all(|path| path.stands_at.is_none()) {
            let step = doubts::not_running(self);
            paths.extend(step.map(|it| Path::new("its containers".to_owned(), None, vec![it])));
        }
        paths
    }

    fn since(&self) -> Option<Timestamp> {
        let conditions = self
            .pod
            .status
            .iter()
            .flat_map(|it| it.conditions.iter().flatten());
        let scheduled = conditions
            .filter(|it| it.type_ == "PodScheduled")
            .find_map(|it| it.last_transition_time.clone());
        scheduled
            .or(self.pod.creation_timestamp())
            .map(|time| time.0)
    }

    fn volume_path(&self, name: &str, gate: &Finding, steps: Vec<Finding>) -> Path {
        self.path_with(name, gate, steps, Vec::new())
    }

    /// `doubts` come last, so that they hide nothing that stops the mount.
    fn path_with(
        &self,
        name: &str,
        gate: &Finding,
        mut steps: Vec<Finding>,
        doubts: Vec<Finding>,
    ) -> Path {
        steps.insert(0, gate.clone());
        let is_mounted = files::is_mounted(self.pod);
        let event = match is_mounted {
            true => self.events.trouble(name),
            false => self.events.obstacle(name),
        };
        if let Some(obstacle) = event.filter(|_| !is_mounted) {
            reported::add_obstacle(&mut steps, obstacle, &self.describe());
        }
        let mut advice = self.events.advice(Some(name));
        advice.retain(|it| doubts.iter().all(|doubt| doubt.detail != it.detail));
        steps.extend(doubts.into_iter().chain(advice));
        let since = match is_mounted {
            true => self.events.trouble_since(name),
            false => self.since(),
        };
        let mut path = Path::new(format!("volume {name}"), since, steps);
        let detail = path.standing().map(|step| &step.detail);
        path.reported_at = event
            .filter(|it| Some(&it.message) == detail)
            .map(|it| it.time);
        path
    }

    async fn issued_steps(&self, facts: &PodFacts, volume: &PodVolume) -> Vec<Finding> {
        let (cluster, pod) = (self.cluster, self.pod);
        let options = match volume.was_served {
            true => facts.options(volume),
            false => facts.options_to_mount(volume),
        };
        let options = match options {
            Ok(options) => options,
            Err(faults) => return vec![Finding::stuck("options", faults, steps::edit(pod))],
        };
        let is_mounted = files::is_mounted(pod);
        if facts.is_finished || (is_mounted && !self.is_thorough) {
            return vec![files::step(self, facts, volume).await];
        }
        let obstacle = self
            .events
            .obstacle(volume.name.as_str())
            .filter(|_| !is_mounted);
        let (claim, node, bus, listener, class, files) = tokio::join!(
            claim::step(self, facts, volume),
            node::step(cluster, pod, DRIVER),
            steps::bus(cluster, &options),
            steps::listener(cluster, facts, &options),
            class::step(cluster, pod, facts, &options, obstacle),
            files::step(self, facts, volume),
        );
        let checked = [
            ("claim", claim),
            ("node", Ok(node)),
            ("bus", bus),
            ("listener", listener),
            ("class", class),
        ];
        let step = |(name, checked)| given_mount(Finding::or_unknown(name, checked), is_mounted);
        checked.into_iter().map(step).chain([files]).collect()
    }

    async fn store_steps(&self, volume: &CSIVolumeSource) -> Vec<Finding> {
        let (cluster, pod) = (self.cluster, self.pod);
        if files::is_mounted(pod) && !self.is_thorough {
            return vec![files::mounted(pod)];
        }
        vec![
            node::step(cluster, pod, &volume.driver).await,
            node::provider(cluster, pod, volume).await,
            files::mounted(pod),
        ]
    }
}

/// A mounted volume has its files, so a fault on its path matters only at its next renewal.
pub fn given_mount(step: Finding, is_mounted: bool) -> Finding {
    if is_mounted && step.state == State::Stuck && step.subject != "claim" {
        return Finding {
            state: State::Warning,
            ..step
        };
    }
    step
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_behind_a_mounted_volume_is_a_warning_unless_it_is_the_claims() {
        for (step, is_mounted, state) in [
            ("class", false, State::Stuck),
            ("class", true, State::Warning),
            ("claim", true, State::Stuck),
        ] {
            let step = given_mount(Finding::stuck(step, "", ""), is_mounted);
            assert_eq!(step.state, state, "{step:?}");
        }
    }
}
