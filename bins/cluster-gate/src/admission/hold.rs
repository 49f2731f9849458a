//! Puts the scheduling gate on a Pod that lacks something.

use keyrail_api::gate::{Action, HELD_LABEL, SCHEDULING_GATE};
use serde_json::{Value, json};

use super::{Answer, Request};
use crate::{gate::Gate, pods, verdict::judge};

pub(super) async fn review(
    gate: &Gate,
    Request {
        subject,
        called_for,
        ..
    }: &Request,
) -> Answer {
    let Some(mut own) = pods::references(&subject.object["spec"]) else {
        return Answer::warn([pods::UNREADABLE.to_owned()]);
    };
    for policy in gate
        .covering(subject, called_for.as_deref())
        .iter()
        .filter(|it| it.action == Action::Hold)
    {
        own.needs.extend(policy.needs(&subject.object));
    }
    // The API server refuses a Pod with both a node and a scheduling gate.
    let can_wait = subject.object["spec"]["nodeName"]
        .as_str()
        .is_none_or(str::is_empty);
    let (inventory, namespace) = (&gate.inventory, &subject.about.namespace);
    // A hold undoes itself when the watch catches up, so it is not worth a read. SecretProviderClasses
    // are, because their CRD may be new, and that takes seconds to be noticed.
    let mut verdict = judge(namespace, &own.needs, &own.providers, |thing| {
        inventory.cached(thing)
    });
    if !(can_wait && own.providers.is_empty() && verdict.is_complete()) {
        verdict = inventory
            .judge_now(namespace, &own.needs, &own.providers)
            .await;
    }
    let mut answer = Answer::warn(own.mistakes);
    if verdict.is_met() {
        return answer;
    }
    let fate = if can_wait {
        "the Pod is held"
    } else {
        "the Pod names its node, and cannot be held"
    };
    answer
        .warnings
        .extend(verdict.lines().iter().map(|line| format!("{fate}: {line}")));
    answer.patch = can_wait.then(|| patch(&subject.object));
    answer
}

/// It keeps the gates and labels of others, and may be applied twice.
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
