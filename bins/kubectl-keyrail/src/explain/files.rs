//! The last step of a volume's path: whether it is mounted, and whether its certificate is being
//! kept valid.

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use keyrail_api::{
    pod::{PodFacts, PodVolume},
    summary::{Version, VolumeReport, VolumeSummary},
};
use keyrail_kube::CallError;
use keyrail_volume::DRIVER;
use kube::ResourceExt;

use super::pod::Case;
use crate::{
    cluster::{condition, is_forbidden, is_running, node_of},
    drivers::is_registered,
    inspect,
    output::{Finding, State},
};

pub fn is_mounted(pod: &Pod) -> bool {
    let has_started = pod.status.as_ref().is_some_and(|status| {
        status
            .phase
            .as_deref()
            .is_some_and(|phase| phase != "Pending")
    });
    has_started || condition(pod, "PodReadyToStartContainers").is_some_and(|(is_true, _)| is_true)
}

pub fn mounted(pod: &Pod) -> Finding {
    if is_mounted(pod) {
        return Finding::new("files", State::Ok, "mounted");
    }
    Finding::new(
        "files",
        State::Waiting,
        "not all of the Pod's volumes are mounted. After a failure, the kubelet tries again within 2m",
    )
}

pub async fn step(case: &Case<'_>, facts: &PodFacts, volume: &PodVolume) -> Finding {
    let (cluster, pod) = (case.cluster, case.pod);
    let (mounted, node) = (mounted(pod), node_of(pod).unwrap_or_default());
    if mounted.state != State::Ok || facts.is_finished {
        return mounted;
    }
    let trouble = case.events.trouble(volume.name.as_str());
    let trouble = trouble.map(|event| Finding::stuck("files", &event.message, case.describe()));
    let driverless = || {
        let cause =
            format_args!("no csi-node runs on {node}, so its Pods' files are not being renewed");
        Finding::stuck("files", cause, "kubectl keyrail doctor")
    };
    let unchecked = |cause| {
        Finding::new(
            "files",
            State::Warning,
            format_args!("mounted, and not checked: {cause}"),
        )
    };
    let drivers = cluster.pods_of("csi-node", Some(node)).await;
    let driver = match drivers.map(|pods| pods.into_iter().find(is_running)) {
        Ok(Some(driver)) => driver,
        Ok(None) => return driverless(),
        Err(error) if is_forbidden(&error) => {
            return match is_registered(cluster, node, DRIVER).await {
                Ok(false) => driverless(),
                _ => trouble.unwrap_or(mounted),
            };
        }
        Err(error) => return trouble.unwrap_or(unchecked(error.to_string())),
    };
    if !case.is_thorough && trouble.is_none() {
        return mounted;
    }
    let reports = match inspect::ask(cluster, &driver, facts.id.uid.as_str()).await {
        Ok(reports) => reports,
        // A firewall may close the admin port to the API server. The Events have to do then.
        Err(error) if error.is::<CallError>() => return trouble.unwrap_or(mounted),
        Err(error) => return trouble.unwrap_or(unchecked(format!("{error:#}"))),
    };
    match reports
        .into_iter()
        .find(|it| it.summary.volume == volume.name.as_str())
    {
        Some(VolumeReport {
            summary,
            trouble: None,
        }) => judge_delivery(&summary, Timestamp::now()).unwrap_or(mounted),
        Some(VolumeReport {
            trouble: Some(trouble),
            ..
        }) => Finding::stuck("files", trouble, case.describe()),
        // The kubelet does not mount a volume that no container uses.
        None if !is_used(pod, volume) => mounted,
        None => Finding::stuck(
            "files",
            "csi-node has not adopted the files yet, so they are not being renewed",
            format_args!("kubectl -n {} logs {}", cluster.system, driver.name_any()),
        ),
    }
}

/// What to know if good files may not be what the program uses.
fn judge_delivery(summary: &VolumeSummary, now: Timestamp) -> Option<Finding> {
    let program = summary.program.as_ref();
    let is_older = program.is_some_and(|it| [it.key, it.trust].contains(&Version::Older));
    let (state, detail) = match summary.restart_at {
        Some(time) if time < now => (
            State::Warning,
            format!(
                "mounted, but the Pod was to be restarted by {time:.0}, and its program may hold an old certificate"
            ),
        ),
        Some(time) if is_older => (
            State::Ok,
            format!(
                "mounted. The program has not read its new files, so the Pod is due for a restart at {time:.0}"
            ),
        ),
        None if is_older => (
            State::Ok,
            "mounted. The program has yet to read its new files".to_owned(),
        ),
        _ => return None,
    };
    Some(Finding::new("files", state, detail))
}

fn is_used(pod: &Pod, volume: &PodVolume) -> bool {
    let containers = pod.spec.iter().flat_map(|spec| {
        spec.init_containers
            .iter()
            .flatten()
            .chain(&spec.containers)
    });
    containers
        .flat_map(|it| it.volume_mounts.iter().flatten())
        .any(|mount| mount.name == volume.name.as_str())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::object;

    #[test]
    fn volumes_are_mounted_once_the_pod_has_its_sandbox() {
        let sandbox = |status| json!([{"type": "PodReadyToStartContainers", "status": status}]);
        for (status, state) in [
            (json!({}), State::Waiting),
            (
                json!({"phase": "Pending", "conditions": sandbox("False")}),
                State::Waiting,
            ),
            (
                json!({"phase": "Pending", "conditions": sandbox("True")}),
                State::Ok,
            ),
            (
                json!({"phase": "Succeeded", "conditions": sandbox("False")}),
                State::Ok,
            ),
        ] {
            assert_eq!(
                mounted(&object(json!({"status": status}))).state,
                state,
                "{status}"
            );
        }
    }

    #[test]
    fn good_files_are_not_called_in_order_if_the_program_may_not_have_them() {
        let (past, future) = ("2000-01-01T00:00:00Z", "2100-01-01T00:00:00Z");
        for (restart_at, key, expected) in [
            (Some(past), "current", Some(State::Warning)),
            (Some(future), "current", None),
            (Some(future), "older", Some(State::Ok)),
            (None, "older", Some(State::Ok)),
            (None, "current", None),
        ] {
            let program = json!({"key": key, "trust": "current"});
            let summary = json!({"volume": "tls", "renewal": "in-place", "restartAt": restart_at, "program": program});
            let finding = judge_delivery(&object(summary), Timestamp::now());
            assert_eq!(finding.map(|it| it.state), expected);
        }
    }
}
