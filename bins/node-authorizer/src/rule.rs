//! The authorization rule, apart from HTTP and the API server.

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReviewSpec};
use keyrail_volume::ObjectName;

const NODE_NAME: &str = "authentication.kubernetes.io/node-name";

#[derive(Debug, PartialEq)]
pub enum Decision {
    /// Leave the request to RBAC.
    NoOpinion,
    Deny(String),
    /// Deny unless this Pod is on this node, which takes a lookup.
    OnlyIfOn {
        node: ObjectName,
        namespace: ObjectName,
        pod: ObjectName,
    },
}

/// Decides a request. Only reads of Pods by `accounts`, those of the nodes' drivers, are restricted.
pub fn decide(review: &SubjectAccessReviewSpec, accounts: &[String]) -> Decision {
    let reads_pods = |request: &&ResourceAttributes| {
        request.group.as_deref().unwrap_or_default().is_empty()
            && request.resource.as_deref() == Some("pods")
            && matches!(request.verb.as_deref(), Some("get" | "list" | "watch"))
    };
    let Some(request) = review
        .resource_attributes
        .as_ref()
        .filter(reads_pods)
        .filter(|_| {
            review
                .user
                .as_ref()
                .is_some_and(|user| accounts.contains(user))
        })
    else {
        return Decision::NoOpinion;
    };
    let node = review
        .extra
        .as_ref()
        .and_then(|extra| <&[String; 1]>::try_from(extra.get(NODE_NAME)?.as_slice()).ok());
    let Some(node) = node.and_then(|[node]| node.parse::<ObjectName>().ok()) else {
        return Decision::Deny(
            "the token names no node: it must be bound to a csi-node Pod".to_owned(),
        );
    };
    if request.verb.as_deref() == Some("get") {
        let name = |text: &Option<String>| text.as_deref()?.parse().ok();
        let named = name(&request.namespace).zip(name(&request.name));
        return named.map_or(
            Decision::Deny("the request names no Pod".to_owned()),
            |(namespace, pod)| Decision::OnlyIfOn {
                node,
                namespace,
                pod,
            },
        );
    }
    let mut requirements = request
        .field_selector
        .iter()
        .flat_map(|selector| selector.requirements.iter().flatten());
    if requirements.any(|it| {
        it.key == "spec.nodeName"
            && it.operator == "In"
            && it.values == Some(vec![node.to_string()])
    }) {
        return Decision::NoOpinion;
    }
    Decision::Deny(format!(
        "a csi-node may list and watch Pods only with the field selector spec.nodeName={node}"
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn is_denied(user: &str, nodes: &[&str], request: Value) -> bool {
        let review =
            json!({"user": user, "extra": {NODE_NAME: nodes}, "resourceAttributes": request});
        matches!(
            decide(
                &serde_json::from_value(review).unwrap(),
                &["csi-node".into(), "workload-api".into()]
            ),
            Decision::Deny(_)
        )
    }

    fn watch(operator: &str, values: &[&str]) -> Value {
        let requirement = json!({"key": "spec.nodeName", "operator": operator, "values": values});
        json!({"verb": "watch", "resource": "pods", "fieldSelector": {"requirements": [requirement]}})
    }

    #[test]
    fn only_its_own_nodes_selector_will_do() {
        assert!(!is_denied("csi-node", &["a"], watch("In", &["a"])));
        for request in [
            watch("In", &["b"]),
            watch("In", &["a", "b"]),
            watch("NotIn", &["a"]),
            json!({"verb": "list", "resource": "pods"}),
        ] {
            assert!(is_denied("csi-node", &["a"], request.clone()), "{request}");
            assert!(
                is_denied("workload-api", &["a"], request.clone()),
                "{request}"
            );
        }
    }

    #[test]
    fn an_unknown_node_is_refused_and_others_are_left_alone() {
        assert!(
            is_denied("csi-node", &[], watch("In", &[""]))
                && is_denied("csi-node", &["a", "b"], watch("In", &["a"]))
        );
        assert!(!is_denied("someone", &[], watch("In", &["b"])));
        assert!(!is_denied(
            "csi-node",
            &[],
            json!({"verb": "list", "resource": "nodes"})
        ));
    }
}
