//! What a `postgresql` object needs.

use k8s_openapi::api::core::v1::{Container, PodSpec, Volume};
use keyrail_api::gate::{HELD_LABEL, Kind, Need, PROMPTED_ANNOTATION, references::References};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Settings;
use crate::{
    jobs::digest,
    subject::{About, Subject},
};

/// The value of the held label on a new cluster. The operator gives such a one the same failed states as one that ran.
pub const NEVER_RAN: &str = "new";

pub struct Cluster {
    pub about: About,
    pub owner: Option<About>,
    pub resource_version: String,
    pub controller_id: String,
    pub own: References,
    /// It may have Pods, so that a new StatefulSet would replace an old one.
    pub has_run: bool,
    pub is_marked: bool,
    pub is_deleting: bool,
    /// Changes with each prompt, so that a need that goes missing again is a new Event.
    pub occasion: u64,
    has_logical_backup: bool,
}

impl Cluster {
    pub fn new(subject: Subject) -> Self {
        let (object, annotations) = (&subject.object, &subject.object["metadata"]["annotations"]);
        let state = object["status"]["PostgresClusterStatus"].as_str();
        Self {
            resource_version: subject
                .metadata("resourceVersion")
                .unwrap_or_default()
                .to_owned(),
            controller_id: annotations["acid.zalan.do/controller"]
                .as_str()
                .unwrap_or_default()
                .to_owned(),
            own: references(&object["spec"]),
            has_run: state == Some("Running")
                || (matches!(state, Some("Updating" | "UpdateFailed" | "SyncFailed"))
                    && subject
                        .labels
                        .get(HELD_LABEL)
                        .is_none_or(|it| it != NEVER_RAN)),
            is_marked: subject.labels.contains_key(HELD_LABEL),
            is_deleting: subject.metadata("deletionTimestamp").is_some(),
            occasion: digest(&annotations[PROMPTED_ANNOTATION].as_str()),
            has_logical_backup: object["spec"]["enableLogicalBackup"] == true,
            about: subject.about,
            owner: subject.owner,
        }
    }

    pub fn needs(&self, settings: &Settings) -> Vec<Need> {
        let backup = settings
            .of_logical_backups
            .iter()
            .filter(|_| self.has_logical_backup);
        let is_made = |need: &Need| {
            need.kind == Kind::Secret && settings.is_credential(&need.name, &self.about.name)
        };
        settings
            .of_every_cluster
            .iter()
            .chain(backup)
            .chain(&self.own.needs)
            .filter(|it| !is_made(it))
            .cloned()
            .collect()
    }
}

fn references(spec: &Value) -> References {
    let list = |field: &str| spec[field].as_array().into_iter().flatten();
    let environment = |name: &Value, of: &Value| json!({"name": name, "env": of["env"], "envFrom": of["envFrom"]});
    let others = ["sidecars", "initContainers"]
        .into_iter()
        .flat_map(list)
        .map(|it| environment(&it["name"], it));
    let volumes = list("additionalVolumes").map(|volume| {
        let mut source = volume["volumeSource"]
            .as_object()
            .cloned()
            .unwrap_or_default();
        source.insert("name".to_owned(), volume["name"].clone());
        source.into()
    });

    let mut mistakes = Vec::new();
    let containers = [environment(&"postgres".into(), spec)]
        .into_iter()
        .chain(others);
    let containers: Vec<Container> = readable("container", containers, &mut mistakes);
    let volumes: Vec<Volume> = readable("volume", volumes, &mut mistakes);
    let mut found = References::of(&PodSpec {
        containers,
        volumes: Some(volumes),
        ..PodSpec::default()
    });
    found.mistakes.extend(mistakes);

    let tls = |field: &str| spec["tls"][field].as_str().filter(|text| !text.is_empty());
    let secret = |field: &str| {
        tls(field).map(|name| Need::new(Kind::Secret, name, format!("spec.tls.{field}")))
    };
    // Without a `caFile`, the operator does not mount the CA.
    found.needs.extend(
        secret("secretName")
            .into_iter()
            .chain(tls("caFile").and(secret("caSecretName"))),
    );
    found
}

/// The CRD leaves these parts unchecked, and one that is malformed must not hide the others.
fn readable<T: DeserializeOwned>(
    what: &str,
    parts: impl Iterator<Item = Value>,
    mistakes: &mut Vec<String>,
) -> Vec<T> {
    let read = |part: Value| {
        let mistake = || {
            format!(
                "{what} {} cannot be read, and is not checked: write it as in a Pod",
                part["name"]
            )
        };
        T::deserialize(&part)
            .map_err(|_| mistakes.push(mistake()))
            .ok()
    };
    parts.filter_map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(spec: Value) -> Cluster {
        Cluster::new(Subject::new(
            "acid.zalan.do/v1",
            "postgresql",
            "ns",
            json!({"metadata": {"name": "db"}, "spec": spec}),
        ))
    }

    #[test]
    fn the_spec_adds_to_what_the_configuration_asks_for() {
        let data = json!({"pod_environment_secret": "all", "logical_backup_cronjob_environment_secret": "backup"});
        let settings = Settings::read(&json!({"data": data}), "ops");
        let env = |name: &str| json!([{"name": "E", "valueFrom": {"secretKeyRef": {"name": name, "key": "k"}}}]);
        for (spec, names) in [
            (json!(null), &[][..]),
            (json!({"enableLogicalBackup": true}), &["backup"]),
            (
                json!({"tls": {"secretName": "a", "caSecretName": "b"}}),
                &["a"],
            ),
            (
                json!({"tls": {"secretName": "a", "caSecretName": "b", "caFile": "ca.crt"}}),
                &["a", "b"],
            ),
            (
                json!({"env": env("a"), "envFrom": [{"configMapRef": {"name": "b"}}]}),
                &["a", "b"],
            ),
            (
                json!({"sidecars": [{"name": "s", "env": env("a")}], "initContainers": [{"env": env("b")}]}),
                &["a", "b"],
            ),
            (
                json!({"additionalVolumes": [{"name": "v", "volumeSource": {"secret": {"secretName": "a"}}}]}),
                &["a"],
            ),
            (
                json!({"env": env("postgres.db.credentials.postgresql.acid.zalan.do")}),
                &[],
            ),
        ] {
            let needs: Vec<_> = cluster(spec.clone())
                .needs(&settings)
                .into_iter()
                .map(|need| need.name)
                .collect();
            assert_eq!(needs, [&["all"], names].concat(), "{spec}");
        }
    }

    #[test]
    fn a_malformed_part_is_named_and_hides_no_other() {
        let volume =
            |name: &str, secret: Value| json!({"name": name, "volumeSource": {"secret": secret}});
        let own = cluster(
            json!({"additionalVolumes": [volume("bad", json!("a")), volume("good", json!({"secretName": "b"}))]}),
        )
        .own;
        assert_eq!(own.needs, [Need::new(Kind::Secret, "b", "volume good")]);
        assert!(own.mistakes[0].starts_with("volume \"bad\" cannot be read"));
    }
}
