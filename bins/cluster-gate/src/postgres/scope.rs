//! Which namespaces the operator watches. Its environment overrides its configuration, so we read
//! that from its Pod.

use k8s_openapi::api::core::v1::{EnvVar, Pod};

const NAMES_ITS_CONFIGURATION: [&str; 2] =
    ["CONFIG_MAP_NAME", "POSTGRES_OPERATOR_CONFIGURATION_OBJECT"];
pub const EVERYWHERE: &str = "*";

pub struct OperatorPod {
    own_namespace: String,
    watched_namespace: Option<String>,
}

impl OperatorPod {
    /// `None` unless the Pod is an operator that uses the configuration of this name.
    pub fn of(pod: Pod, configuration: &str) -> Option<Self> {
        let own_namespace = pod.metadata.namespace?;
        let reads_it = |it: &EnvVar| {
            let name = it
                .value
                .as_deref()
                .and_then(|value| value.rsplit('/').next());
            NAMES_ITS_CONFIGURATION.contains(&it.name.as_str()) && name == Some(configuration)
        };
        let variables = pod
            .spec?
            .containers
            .into_iter()
            .filter_map(|it| it.env)
            .find(|it| it.iter().any(reads_it))?;
        let value = |variable: EnvVar| match variable.value_from.and_then(|from| from.field_ref) {
            Some(field) => {
                (field.field_path == "metadata.namespace").then(|| own_namespace.clone())
            }
            None => variable.value.filter(|value| !value.is_empty()),
        };
        let watched_namespace = variables
            .into_iter()
            .find(|it| it.name == "WATCHED_NAMESPACE")
            .and_then(value);
        Some(Self {
            own_namespace,
            watched_namespace,
        })
    }
}

/// Whether the operator watches `namespace`. With neither a setting nor a Pod to go by, assume that
/// it watches all.
pub fn watches(pod: Option<&OperatorPod>, configured: Option<&str>, namespace: &str) -> bool {
    let watched = pod
        .and_then(|it| it.watched_namespace.as_deref())
        .or(configured);
    let watched = watched
        .or(pod.map(|it| it.own_namespace.as_str()))
        .unwrap_or(EVERYWHERE);
    watched == EVERYWHERE || watched == namespace
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(configuration: &str, mut watched: Value) -> Option<OperatorPod> {
        watched["name"] = "WATCHED_NAMESPACE".into();
        let container = json!({"name": "c", "env": [{"name": "CONFIG_MAP_NAME", "value": configuration}, watched]});
        let pod = json!({"metadata": {"namespace": "own"}, "spec": {"containers": [container]}});
        OperatorPod::of(serde_json::from_value(pod).unwrap(), "ours")
    }

    #[test]
    fn the_environment_beats_the_configuration_and_both_beat_its_own_namespace() {
        let own = json!({"valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}});
        for (pod, configured, watched) in [
            (None, None, &["a", "b", "own"][..]),
            (None, Some("a"), &["a"]),
            (
                pod("theirs", json!({"value": "b"})),
                Some("*"),
                &["a", "b", "own"],
            ),
            (pod("ours", json!({})), None, &["own"]),
            (pod("ours", json!({"value": ""})), Some("a"), &["a"]),
            (pod("own/ours", json!({"value": "b"})), Some("a"), &["b"]),
            (pod("ours", own), Some("*"), &["own"]),
        ] {
            let found = ["a", "b", "own"]
                .into_iter()
                .filter(|it| watches(pod.as_ref(), configured, it));
            assert_eq!(Vec::from_iter(found), watched, "{configured:?}");
        }
    }
}
