//! What keeps a Pod from working although its volumes can be mounted. It comes from objects, so it
//! outlives the Events that told of it.

use k8s_openapi::api::core::v1::{Pod, Service};
use keyrail_api::pod::{PodFacts, PodVolume};
use keyrail_volume::scope::Scope;
use kube::{ResourceExt, api::ListParams, core::PartialObjectMeta};

use super::{pod::Case, steps::edit};
use crate::{
    cluster::is_ready,
    output::{self, Finding, State},
};

/// Of a container's or a scheduler's own words.
const LONGEST_MESSAGE: usize = 300;

pub async fn of_volume(case: &Case<'_>, facts: &PodFacts, volume: &PodVolume) -> Vec<Finding> {
    if facts.is_finished {
        return Vec::new();
    }
    let stuck = |notice| Finding::stuck("options", notice, edit(case.pod));
    let mut findings = Vec::from_iter(volume.misspellings().map(stuck));
    // The spec does not show the groups that an image gives its user.
    findings.extend(volume.unreadable().map(|notice| match is_ready(case.pod) {
        true => Finding::new("options", State::Warning, notice),
        false => stuck(notice),
    }));
    if case.is_thorough {
        findings.extend(absent_services(case, facts, volume).await);
    }
    findings
}

/// A copy is found by labels, and a Service may come later. So this is only a hint.
async fn absent_services(case: &Case<'_>, facts: &PodFacts, volume: &PodVolume) -> Option<Finding> {
    let scopes = facts.options(volume).ok()?.scopes;
    let wanted = Vec::from_iter(scopes.iter().filter_map(|scope| {
        match scope {
            // The labels before the last are those of a headless Service's Pods.
            Scope::Service(name) => name
                .rsplit('.')
                .next()
                .map(str::to_ascii_lowercase)
                .filter(|it| it != "*"),
            _ => None,
        }
    }));
    wanted.first()?;
    let (cluster, namespace) = (case.cluster, facts.id.namespace.as_str());
    let api = cluster.within::<PartialObjectMeta<Service>>(namespace);
    let services = cluster.list(api, ListParams::default()).await.ok()?;
    let absent = wanted
        .iter()
        .find(|name| services.iter().all(|it| it.name_any() != **name))?;
    Some(Finding {
        fix: Some(format!("kubectl -n {namespace} get services")),
        ..Finding::new(
            "scope",
            State::Hint,
            format_args!(
                "its scope names the Service {absent}, and namespace {namespace} has none of that name"
            ),
        )
    })
}

/// Set for a Pod that does not run, for a reason that no step of its volumes has shown.
pub fn not_running(case: &Case<'_>) -> Option<Finding> {
    let (state, detail) =
        standstill(case.pod).filter(|it| case.is_thorough || it.0 != State::Warning)?;
    Some(Finding {
        fix: Some(case.describe()),
        ..Finding::new("pod", state, output::cut(&detail, LONGEST_MESSAGE))
    })
}

fn standstill(pod: &Pod) -> Option<(State, String)> {
    let status = pod.status.clone().unwrap_or_default();
    let phase = status.phase.as_deref().unwrap_or("Pending");
    if ["Succeeded", "Failed"].contains(&phase) {
        return Some((
            State::Warning,
            format!("the Pod has ended, with the phase {phase}"),
        ));
    }
    let containers = [&status.init_container_statuses, &status.container_statuses];
    let waiting = containers.into_iter().flatten().flatten().find_map(|it| {
        let reason = it.state.as_ref()?.waiting.as_ref()?.reason.as_ref()?;
        Some(format!("container {} is in {reason}", it.name))
    });
    // Between two starts, one that crashes shows as ended for a while.
    let restarts = pod
        .spec
        .as_ref()
        .and_then(|it| it.restart_policy.as_deref())
        != Some("Never");
    let crashed = status.container_statuses.iter().flatten().find_map(|it| {
        let code = it.state.as_ref()?.terminated.as_ref()?.exit_code;
        (restarts && code != 0).then(|| format!("container {} has ended with {code}", it.name))
    });
    let cause = waiting
        .or(crashed)
        .or((phase != "Running").then(|| format!("its phase is {phase}")))?;
    let detail = format!("the Pod is not running, for no reason that Keyrail knows of: {cause}");
    Some((State::Waiting, detail))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::object;

    #[test]
    fn only_a_pod_whose_containers_run_is_in_order() {
        let waiting =
            json!([{"name": "web", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}]);
        for (status, expected) in [
            (json!({"phase": "Running"}), None),
            (
                json!({"phase": "Running", "containerStatuses": waiting}),
                Some(State::Waiting),
            ),
            (
                json!({"phase": "Running", "containerStatuses": [{"state": {"terminated": {"exitCode": 1}}}]}),
                Some(State::Waiting),
            ),
            (json!({"phase": "Pending"}), Some(State::Waiting)),
            (json!({}), Some(State::Waiting)),
            (json!({"phase": "Failed"}), Some(State::Warning)),
        ] {
            let found = standstill(&object(json!({"status": status})));
            assert_eq!(found.map(|it| it.0), expected, "{status}");
        }
    }
}
