//! What the operator's configuration asks for, in either of its forms.

use k8s_openapi::api::core::v1::{Container, PodSpec};
use keyrail_api::gate::{Kind, Need, references::References};
use serde::Deserialize;
use serde_json::Value;

use crate::policy::{is_label_key, trim};

const CREDENTIALS_SUFFIX: &str = ".credentials.postgresql.acid.zalan.do";

#[derive(Debug, PartialEq)]
pub struct Settings {
    pub name_label: String,
    pub watched_namespace: Option<String>,
    pub has_finalizers: bool,
    pub of_every_cluster: Vec<Need>,
    /// The containers that join every cluster, by name.
    pub sidecars: Vec<(String, Vec<Need>)>,
    pub of_logical_backups: Option<Need>,
    /// What the operator itself reads at its start, each with its namespace.
    pub of_operator: Vec<(String, Need)>,
    credentials_template: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self::read(&Value::Null, "")
    }
}

impl Settings {
    /// Reads an OperatorConfiguration or a ConfigMap that is in the operator's `namespace`.
    pub fn read(object: &Value, namespace: &str) -> Self {
        let text = |section: &str, key: &str| {
            let value = object["configuration"][section][key]
                .as_str()
                .or(object["data"][key].as_str());
            value.map(trim).filter(|text| !text.is_empty())
        };
        let need = |kind, name: &str, key: &str| {
            Need::new(kind, name, format!("postgres-operator's {key}"))
        };
        let secret = |section, key| text(section, key).map(|name| need(Kind::Secret, name, key));
        let placed = |kind, name: &str, key: &str, default: &str| {
            let (namespace, name) = name.split_once('/').unwrap_or((default, name));
            (namespace.to_owned(), need(kind, name, key))
        };

        let key = "pod_environment_configmap";
        let config_map =
            text("kubernetes", key).map(|name| placed(Kind::ConfigMap, name, key, namespace));
        let of_every_cluster = [
            secret("kubernetes", "pod_environment_secret"),
            config_map.map(|(namespace, need)| Need {
                or_in: Some(namespace),
                ..need
            }),
            secret("aws_or_gcp", "additional_secret_mount"),
        ];

        let (one, many) = (
            "infrastructure_roles_secret_name",
            "infrastructure_roles_secrets",
        );
        let listed = object["configuration"]["kubernetes"][many]
            .as_array()
            .into_iter()
            .flatten();
        let listed = listed
            .filter_map(|role| role["secretname"].as_str())
            .map(|name| (name, many, namespace));
        let pairs = text("kubernetes", many)
            .into_iter()
            .flat_map(|it| it.split(','))
            .filter_map(|it| it.split_once(':'));
        let inline = pairs.filter(|(key, _)| trim(key) == "secretname");
        let inline =
            inline.map(|(_, name)| (trim(name).trim_matches(['"', '\'']), many, "default"));
        let roles = text("kubernetes", one)
            .map(|name| (name, one, namespace))
            .into_iter()
            .chain(listed)
            .chain(inline);

        let name_label =
            text("kubernetes", "cluster_name_label").filter(|label| is_label_key(label));
        Self {
            name_label: name_label.unwrap_or("cluster-name").to_owned(),
            has_finalizers: object["configuration"]["kubernetes"]["enable_finalizers"] == true
                || text("kubernetes", "enable_finalizers")
                    .is_some_and(|it| it.eq_ignore_ascii_case("true")),
            watched_namespace: text("kubernetes", "watched_namespace").map(str::to_owned),
            of_every_cluster: of_every_cluster.into_iter().flatten().collect(),
            sidecars: object["configuration"]["sidecars"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(sidecar)
                .collect(),
            of_logical_backups: secret(
                "logical_backup",
                "logical_backup_cronjob_environment_secret",
            ),
            of_operator: roles
                .map(|(name, key, default)| placed(Kind::Secret, name, key, default))
                .collect(),
            credentials_template: text("kubernetes", "secret_name_template").map(str::to_owned),
        }
    }

    /// Whether the operator makes this Secret itself.
    pub fn is_credential(&self, secret: &str, cluster: &str) -> bool {
        let fits = |template: &String| {
            let pattern = (template.replace("{cluster}", cluster))
                .replace("{tprkind}", "postgresql")
                .replace("{tprgroup}", "acid.zalan.do");
            let Some((before, after)) = pattern.split_once("{username}") else {
                return pattern == secret;
            };
            secret
                .strip_prefix(before)
                .and_then(|rest| rest.strip_suffix(after))
                .is_some_and(|user| !user.is_empty())
        };
        secret.ends_with(CREDENTIALS_SUFFIX) || self.credentials_template.iter().any(fits)
    }
}

fn sidecar(container: &Value) -> Option<(String, Vec<Need>)> {
    let container = Container::deserialize(container).ok()?;
    let name = container.name.clone();
    let mut needs = References::of(&PodSpec {
        containers: vec![container],
        ..PodSpec::default()
    })
    .needs;
    needs
        .iter_mut()
        .for_each(|need| need.needed_by += ", a sidecar in postgres-operator's configuration");
    Some((name, needs))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    #[test]
    fn both_forms_mean_the_same() {
        let flat = json!({"data": {
            "pod_environment_secret": "pod-config\r\n",
            "pod_environment_configmap": "shared",
            "additional_secret_mount": "cloud",
            "logical_backup_cronjob_environment_secret": "backup",
            "cluster_name_label": "db",
            "watched_namespace": "a",
            "infrastructure_roles_secret_name": "roles",
            "infrastructure_roles_secrets": "secretname: monitoring, userkey: user",
        }});
        let nested = json!({"configuration": {
            "kubernetes": {
                "pod_environment_secret": "pod-config",
                "pod_environment_configmap": "ops/shared",
                "cluster_name_label": "db",
                "watched_namespace": "a",
                "infrastructure_roles_secret_name": "ops/roles",
                "infrastructure_roles_secrets": [{"secretname": "default/monitoring"}],
            },
            "aws_or_gcp": {"additional_secret_mount": "cloud"},
            "logical_backup": {"logical_backup_cronjob_environment_secret": "backup"},
        }});
        let settings = Settings::read(&flat, "ops");
        assert_eq!(settings, Settings::read(&nested, "ops"));
        let needs: Vec<_> = settings
            .of_every_cluster
            .iter()
            .map(|it| (it.name.as_str(), it.or_in.as_deref()))
            .collect();
        assert_eq!(
            needs,
            [
                ("pod-config", None),
                ("shared", Some("ops")),
                ("cloud", None)
            ]
        );
        assert_eq!(
            (settings.name_label.as_str(), settings.of_operator.len()),
            ("db", 2)
        );
    }

    #[test]
    fn empty_or_odd_settings_ask_for_nothing() {
        let odd = json!({"data": {"pod_environment_secret": " ", "cluster_name_label": "a b"}, "configuration": 7});
        assert_eq!(Settings::read(&odd, "ops"), Settings::default());
    }

    #[test]
    fn the_operators_credentials_are_known_by_their_template() {
        let settings = Settings::read(
            &json!({"data": {"secret_name_template": "{cluster}-{username}-{tprkind}"}}),
            "ops",
        );
        for (secret, is_credential) in [
            ("standby.other.credentials.postgresql.acid.zalan.do", true),
            ("db-app-user-postgresql", true),
            ("db-postgresql", false),
            ("pod-config", false),
        ] {
            assert_eq!(
                settings.is_credential(secret, "db"),
                is_credential,
                "{secret}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn any_settings_give_a_usable_label_and_know_the_usual_credentials(text in "(secretname|\\{username\\}|[a/:, 'é]){0,8}") {
            let keys = ["pod_environment_configmap", "infrastructure_roles_secrets", "cluster_name_label", "secret_name_template"];
            let data: Value = keys.into_iter().map(|key| (key, text.as_str())).collect();
            let settings = Settings::read(&json!({"data": data}), "ops");
            let usual = format!("app.db{CREDENTIALS_SUFFIX}");
            prop_assert!(is_label_key(&settings.name_label) && settings.is_credential(&usual, "db"));
            prop_assert!(!settings.is_credential("other", "db") || text.contains("username"));
        }
    }
}
