use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReviewSpec};
use keyrail_volume::ObjectName;

const NODE_NAME: &str = "authentication.kubernetes.io/node-name";

#[derive(Debug, PartialEq)]
pub enum Ruling {
    NoOpinion,
    Deny(String),
    OnlyIfOn {
        node: ObjectName,
        namespace: ObjectName,
        pod: ObjectName,
    },
}

pub fn judge(review: &SubjectAccessReviewSpec, account: &str) -> Ruling {
    let reads_pods = |asked: &&ResourceAttributes| {
        asked.group.as_deref().unwrap_or_default().is_empty()
            && asked.resource.as_deref() == Some("pods")
            && matches!(asked.verb.as_deref(), Some("get" | "list" | "watch"))
    };
    let Some(asked) = review
        .resource_attributes
        .as_ref()
        .filter(reads_pods)
        .filter(|_| review.user.as_deref() == Some(account))
    else {
        return Ruling::NoOpinion;
    };
    let node = review
        .extra
        .as_ref()
        .and_then(|extra| <&[String; 1]>::try_from(extra.get(NODE_NAME)?.as_slice()).ok());
    let Some(node) = node.and_then(|[node]| node.parse::<ObjectName>().ok()) else {
        return Ruling::Deny(
            "the token names no node: it must be bound to a csi-node Pod".to_owned(),
        );
    };
    if asked.verb.as_deref() == Some("get") {
        let name = |text: &Option<String>| text.as_deref()?.parse().ok();
        let named = name(&asked.namespace).zip(name(&asked.name));
        return named.map_or(
            Ruling::Deny("the request names no Pod".to_owned()),
            |(namespace, pod)| Ruling::OnlyIfOn {
                node,
                namespace,
                pod,
            },
        );
    }
    let mut requirements = asked
        .field_selector
        .iter()
        .flat_map(|selector| selector.requirements.iter().flatten());
    if requirements.any(|it| {
        it.key == "spec.nodeName"
            && it.operator == "In"
            && it.values == Some(vec![node.to_string()])
    }) {
        return Ruling::NoOpinion;
    }
    Ruling::Deny(format!(
        "a csi-node may list and watch Pods only with the field selector spec.nodeName={node}"
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn is_denied(user: &str, nodes: &[&str], asked: Value) -> bool {
        let review =
            json!({"user": user, "extra": {NODE_NAME: nodes}, "resourceAttributes": asked});
        matches!(
            judge(&serde_json::from_value(review).unwrap(), "csi-node"),
            Ruling::Deny(_)
        )
    }

    fn watch(operator: &str, values: &[&str]) -> Value {
        let requirement = json!({"key": "spec.nodeName", "operator": operator, "values": values});
        json!({"verb": "watch", "resource": "pods", "fieldSelector": {"requirements": [requirement]}})
    }

    #[test]
    fn only_its_own_nodes_selector_will_do() {
        assert!(!is_denied("csi-node", &["a"], watch("In", &["a"])));
        for asked in [
            watch("In", &["b"]),
            watch("In", &["a", "b"]),
            watch("NotIn", &["a"]),
            json!({"verb": "list", "resource": "pods"}),
        ] {
            assert!(is_denied("csi-node", &["a"], asked.clone()), "{asked}");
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
