//! Puts the scheduling gate on a Pod that lacks something.

use keyrail_api::gate::{Action, HELD_LABEL, SCHEDULING_GATE};
use serde_json::{Value, json};

use super::{Request, Response};
use crate::{gate::Gate, pods, verdict::judge};

pub(super) async fn review(
    gate: &Gate,
    Request {
        subject,
        webhook_policy,
        ..
    }: &Request,
) -> Response {
    let Some(mut references) = pods::references(&subject.object["spec"]) else {
        return Response::warn([pods::UNREADABLE.to_owned()]);
    };
    for policy in gate
        .covering(subject, webhook_policy.as_deref())
        .iter()
        .filter(|it| it.action == Action::Hold)
    {
        references.needs.extend(policy.needs(&subject.object));
    }
    // The API server refuses a Pod with both a node and a scheduling gate.
    let can_wait = subject.object["spec"]["nodeName"]
        .as_str()
        .is_none_or(str::is_empty);
    let inventory = &gate.inventory;
    let namespace = &subject.id.namespace;
    // A stale cache can only hold the Pod until the watch catches up, so we do not ask the API
    // server. We do for SecretProviderClasses: their CRD may have just been installed, which the
    // watch takes seconds to notice.
    let mut verdict = judge(
        namespace,
        &references.needs,
        &references.providers,
        |dependency| inventory.cached(dependency),
    );
    if !(can_wait && references.providers.is_empty() && verdict.is_complete()) {
        verdict = inventory
            .judge_now(namespace, &references.needs, &references.providers)
            .await;
    }
    let mut response = Response::warn(references.mistakes);
    if verdict.is_met() {
        return response;
    }
    let consequence = if can_wait {
        "the Pod is held"
    } else {
        "the Pod names its node, and cannot be held"
    };
    response.warnings.extend(
        verdict
            .lines()
            .iter()
            .map(|line| format!("{consequence}: {line}")),
    );
    response.patch = can_wait.then(|| patch(&subject.object));
    response
}

/// The JSON patch that holds a Pod. It keeps other gates and labels, and is idempotent.
fn patch(pod: &Value) -> Value {
    let mut labels = pod["metadata"]["labels"]
        .as_object()
        .cloned()
        .unwrap_or_default();
    labels.insert(HELD_LABEL.to_owned(), "true".into());
    let mut gates = pod["spec"]["schedulingGates"]
        .as_array()
        .cloned()
        .unwrap_or_default();
    if !gates.iter().any(|gate| gate["name"] == SCHEDULING_GATE) {
        gates.push(json!({"name": SCHEDULING_GATE}));
    }
    json!([
        {"op": "add", "path": "/metadata/labels", "value": labels},
        {"op": "add", "path": "/spec/schedulingGates", "value": gates},
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_call_adds_no_second_gate() {
        let (ours, theirs) = (json!({"name": SCHEDULING_GATE}), json!({"name": "theirs"}));
        for gates in [json!([theirs]), json!([theirs, ours])] {
            let patch = patch(
                &json!({"metadata": {"labels": {"a": "b"}}, "spec": {"schedulingGates": gates}}),
            );
            assert_eq!(patch[0]["value"], json!({"a": "b", HELD_LABEL: "true"}));
            assert_eq!(patch[1]["value"], json!([theirs, ours]));
        }
    }
}
