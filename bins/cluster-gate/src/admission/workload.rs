//! Warns the user who applies a Deployment, Job or similar if its Pods will have to wait.

use serde_json::{Value, json};

use super::{Request, Response};
use crate::{gate::Gate, pods};

pub(super) async fn review(gate: &Gate, Request { subject, old, .. }: &Request) -> Response {
    let Some(spec) = pod_spec(&subject.object).filter(|spec| Some(spec) != pod_spec(old).as_ref())
    else {
        return Response::default();
    };
    let Some(references) = pods::references(&spec) else {
        return Response::warn([pods::UNREADABLE.to_owned()]);
    };
    let verdict = gate
        .inventory
        .judge_now(
            &subject.id.namespace,
            &references.needs,
            &references.providers,
        )
        .await;
    let missing = verdict
        .lines()
        .into_iter()
        .map(|line| format!("its Pods will wait: {line}"));
    Response::warn(references.mistakes.into_iter().chain(missing))
}

/// The spec that its Pods will have.
fn pod_spec(workload: &Value) -> Option<Value> {
    let spec = workload
        .pointer("/spec/jobTemplate/spec")
        .unwrap_or(&workload["spec"]);
    let mut pod = spec["template"]["spec"].as_object()?.clone();
    // A StatefulSet's claims become volumes, which a listener scope may name.
    let claims = spec["volumeClaimTemplates"]
        .as_array()
        .into_iter()
        .flatten();
    let claims =
        claims.map(|claim| json!({"name": claim["metadata"]["name"], "persistentVolumeClaim": {}}));
    let volumes = pod
        .get("volumes")
        .and_then(Value::as_array)
        .into_iter()
        .flatten()
        .cloned()
        .chain(claims)
        .collect();
    pod.insert("volumes".to_owned(), volumes);
    Some(pod.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_template_is_found_in_each_kind() {
        let template = json!({"spec": {"volumes": [{"name": "a"}]}});
        for (spec, volumes) in [
            (json!({"template": template}), 1),
            (json!({"jobTemplate": {"spec": {"template": template}}}), 1),
            (
                json!({"template": template, "volumeClaimTemplates": [{"metadata": {"name": "listener"}}]}),
                2,
            ),
        ] {
            assert_eq!(
                pod_spec(&json!({"spec": spec})).unwrap()["volumes"]
                    .as_array()
                    .unwrap()
                    .len(),
                volumes
            );
        }
        assert_eq!(pod_spec(&Value::Null), None);
    }
}
