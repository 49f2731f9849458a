//! Why a Pod waits. Every cause is derived from objects, and none from an Event.

mod claim;
mod class;
mod files;
mod namespace;
mod node;
mod steps;

use std::str::FromStr;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use keyrail_api::pod::{PodFacts, PodView, PodVolume};
use keyrail_volume::{DRIVER, ObjectName};
use kube::ResourceExt;
pub use node::driver_on;
use serde::Serialize;

use crate::{
    cluster::{Cluster, condition},
    output::{self, Finding, Report, State},
};

#[derive(Clone)]
pub enum Subject {
    Pod(ObjectName),
    Namespace(ObjectName),
}

impl FromStr for Subject {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) = text.trim().split_once('/').unwrap_or(("pod", text));
        let name = ObjectName::typed(name).map_err(|fix| fix.to_string())?;
        match kind.to_ascii_lowercase().as_str() {
            "po" | "pod" | "pods" => Ok(Self::Pod(name)),
            "ns" | "namespace" | "namespaces" => Ok(Self::Namespace(name)),
            _ => Err("write POD or namespace/NAME, and give a Pod's namespace with -n".to_owned()),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    subject: String,
    paths: Vec<Path>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Path {
    of: String,
    /// The first step that is stuck, or failing that the first that is not done.
    stands_at: Option<String>,
    since: Option<Timestamp>,
    steps: Vec<Finding>,
}

impl Path {
    fn new(of: String, since: Option<Timestamp>, steps: Vec<Finding>) -> Self {
        let first = |state| steps.iter().find(|step| step.state == state);
        let stands_at = first(State::Stuck)
            .or(first(State::Waiting))
            .map(|step| step.subject.clone());
        Self {
            of,
            since: since.filter(|_| stands_at.is_some()),
            stands_at,
            steps,
        }
    }
}

impl Report for Explanation {
    fn text(&self) -> String {
        let path = |path: &Path| {
            let waited = path.since.map(|since| {
                format!(
                    ", for {}",
                    output::roughly(since.duration_until(Timestamp::now()).unsigned_abs())
                )
            });
            let standing = path
                .stands_at
                .as_ref()
                .map_or("is in order".to_owned(), |step| {
                    format!("stands at {step}{}", waited.unwrap_or_default())
                });
            format!(
                "{}: {} {standing}\n{}",
                self.subject,
                path.of,
                output::findings("STEP", &path.steps)
            )
        };
        self.paths.iter().map(path).collect::<Vec<_>>().join("\n")
    }

    fn is_well(&self) -> bool {
        self.paths.iter().all(|path| path.stands_at.is_none())
    }
}

pub async fn explain(cluster: &Cluster, subject: Subject) -> Result<Explanation> {
    match subject {
        Subject::Pod(name) => {
            let pod = cluster.pod(&name).await?;
            Ok(Explanation {
                subject: format!("Pod {}/{name}", cluster.namespace),
                paths: paths(cluster, &pod).await?,
            })
        }
        Subject::Namespace(name) => Ok(Explanation {
            subject: format!("Namespace {name}"),
            paths: vec![namespace::path(cluster, &name).await?],
        }),
    }
}

async fn paths(cluster: &Cluster, pod: &Pod) -> Result<Vec<Path>> {
    if let Some(deleted) = namespace::deleted_at(&pod.metadata) {
        return Ok(vec![Path::new(
            "its deletion".to_owned(),
            Some(deleted),
            vec![namespace::pod(cluster, pod).await],
        )]);
    }
    let conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    let scheduled = conditions
        .filter(|it| it.type_ == "PodScheduled")
        .find_map(|it| it.last_transition_time.clone());
    let since = scheduled.or(pod.creation_timestamp()).map(|time| time.0);
    let gate = Finding::or_unknown("gate", steps::gate(cluster, pod).await);
    let mut paths = Vec::new();
    let facts = serde_json::from_value::<PodView>(serde_json::to_value(pod)?)?.facts();
    for (facts, volume) in facts
        .iter()
        .flat_map(|facts| facts.volumes.iter().map(move |volume| (facts, volume)))
    {
        let steps = [gate.clone()]
            .into_iter()
            .chain(volume_steps(cluster, pod, facts, volume).await)
            .collect();
        paths.push(Path::new(format!("volume {}", volume.name), since, steps));
    }
    for (name, csi) in pod
        .spec
        .iter()
        .flat_map(|spec| spec.volumes.iter().flatten())
        .filter_map(|it| Some((&it.name, it.csi.as_ref()?)))
    {
        if csi.driver == keyrail_api::secrets_store::DRIVER {
            let steps = vec![
                gate.clone(),
                node::step(cluster, pod, &csi.driver).await,
                node::provider(cluster, pod, csi).await,
                files::mounted(pod),
            ];
            paths.push(Path::new(format!("volume {name}"), since, steps));
        }
    }
    if paths.is_empty() {
        paths.push(Path::new(
            "with no Keyrail volume, it".to_owned(),
            since,
            vec![gate],
        ));
    }
    Ok(paths)
}

async fn volume_steps(
    cluster: &Cluster,
    pod: &Pod,
    facts: &PodFacts,
    volume: &PodVolume,
) -> Vec<Finding> {
    let options = match facts.options(volume) {
        Ok(options) => options,
        Err(faults) => return vec![Finding::stuck("options", faults, steps::edit(pod))],
    };
    let is_mounted =
        condition(pod, "PodReadyToStartContainers").is_some_and(|(is_true, _)| is_true);
    let (claim, node, bus, listener, class, files) = tokio::join!(
        claim::step(cluster, pod, facts, volume),
        node::step(cluster, pod, DRIVER),
        steps::bus(cluster, &options),
        steps::listener(cluster, facts, &options),
        class::step(cluster, pod, facts, &options),
        files::step(cluster, pod, facts, volume),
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

/// A mounted volume has its files, so a fault on its path matters only at its next renewal.
fn given_mount(step: Finding, is_mounted: bool) -> Finding {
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
    use crate::fixtures::NOW;

    #[test]
    fn a_path_stands_at_its_first_stuck_step_or_else_its_first_waiting_one() {
        for (states, stands_at) in [
            ([State::Ok, State::Ok, State::Ok], None),
            ([State::Ok, State::Warning, State::Unknown], None),
            ([State::Ok, State::Waiting, State::Waiting], Some("1")),
            ([State::Waiting, State::Stuck, State::Stuck], Some("1")),
        ] {
            let steps = states
                .iter()
                .enumerate()
                .map(|(number, state)| Finding::new(number, *state, ""));
            let path = Path::new("volume tls".to_owned(), Some(NOW), steps.collect());
            assert_eq!(path.stands_at.as_deref(), stands_at, "{states:?}");
            assert_eq!(path.since.is_some(), stands_at.is_some());
            let explanation = Explanation {
                subject: String::new(),
                paths: vec![path],
            };
            assert_eq!(explanation.is_well(), stands_at.is_none());
        }
    }

    #[test]
    fn a_fault_behind_a_mounted_volume_is_a_warning_unless_it_is_the_claims() {
        for (step, is_mounted, state) in [
            ("class", false, State::Stuck),
            ("class", true, State::Warning),
            ("claim", true, State::Stuck),
        ] {
            assert_eq!(
                given_mount(Finding::stuck(step, "", ""), is_mounted).state,
                state,
                "{step}"
            );
        }
    }

    #[test]
    fn a_subject_is_a_pod_unless_it_says_otherwise() {
        for text in ["web", "pod/web", " Pods/web "] {
            assert!(
                matches!(text.parse(), Ok(Subject::Pod(name)) if name.as_str() == "web"),
                "{text}"
            );
        }
        assert!(
            matches!("ns/shop".parse(), Ok(Subject::Namespace(name)) if name.as_str() == "shop")
        );
        assert!(
            "shop/web"
                .parse::<Subject>()
                .is_err_and(|fix| fix.contains("-n"))
        );
    }
}
