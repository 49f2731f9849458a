//! What a `postgresql` object needs.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{Container, PodSpec, Volume};
use keyrail_api::gate::{
    DISABLED, HELD_LABEL, Kind, NAMESPACE_LABEL, Need, PROMPTED_ANNOTATION, references::References,
};
use keyrail_fair::weight;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    Settings,
    hold::{self, CloneSource},
    step::{ClusterState, Mark, Step, Update},
};
use crate::{
    jobs::digest,
    pods,
    subject::{ObjectId, Subject},
};

const FINALIZER: &str = "postgres-operator.acid.zalan.do";
const DATA_DIRECTORY: &str = "/home/postgres/pgdata";

pub struct Cluster {
    pub id: ObjectId,
    pub owner: Option<ObjectId>,
    pub controller_id: String,
    pub references: References,
    pub state: ClusterState,
    pub is_deleting: bool,
    pub has_opted_out: bool,
    /// The `occasion` of its Events. It changes with each prompt, so that a need that goes missing
    /// again gets a new Event.
    pub occasion: u64,
    pub has_logical_backup: bool,
    resource_version: String,
    source: CloneSource,
    sidecars: Vec<String>,
    finalizers: Vec<String>,
}

impl Cluster {
    pub fn new(subject: Subject) -> Self {
        let spec = &subject.object["spec"];
        let annotations = &subject.object["metadata"]["annotations"];
        let status = subject.object["status"]["PostgresClusterStatus"].as_str();
        let mark = subject.labels.get(HELD_LABEL).map(|label| Mark::of(label));
        let is_past_creation = matches!(status, Some("Updating" | "UpdateFailed" | "SyncFailed"));
        Self {
            controller_id: annotations["acid.zalan.do/controller"]
                .as_str()
                .unwrap_or_default()
                .to_owned(),
            references: references(spec),
            state: ClusterState {
                mark,
                is_held: hold::is_held(&spec["clone"]),
                has_run: status == Some("Running") || (is_past_creation && mark != Some(Mark::New)),
                has_failed: matches!(status, Some("CreateFailed" | "UpdateFailed" | "SyncFailed")),
            },
            is_deleting: subject.metadata("deletionTimestamp").is_some(),
            has_opted_out: annotations[NAMESPACE_LABEL]
                .as_str()
                .is_some_and(|it| it.trim().eq_ignore_ascii_case(DISABLED)),
            finalizers: list(&subject.object["metadata"]["finalizers"])
                .filter_map(Value::as_str)
                .map(str::to_owned)
                .collect(),
            occasion: digest(&annotations[PROMPTED_ANNOTATION].as_str()),
            has_logical_backup: spec["enableLogicalBackup"] == true,
            resource_version: subject
                .metadata("resourceVersion")
                .unwrap_or_default()
                .to_owned(),
            source: CloneSource::of(&spec["clone"]),
            sidecars: list(&spec["sidecars"])
                .filter_map(|it| Some(it["name"].as_str()?.to_owned()))
                .collect(),
            id: subject.id,
            owner: subject.owner,
        }
    }

    pub fn weight(&self) -> usize {
        let texts = self.controller_id.len()
            + self.source.weight()
            + weight::of_strings(self.sidecars.iter().chain(&self.finalizers));
        size_of::<Self>() + texts + pods::weigh(&self.references)
    }

    pub fn update(&self, step: Step) -> Update {
        let (resource_version, source) = (self.resource_version.clone(), self.source.clone());
        Update {
            step,
            resource_version,
            source,
            is_held: self.state.is_held,
            finalizers: None,
        }
    }

    /// Its finalizers, with the operator's added. If operator 2.x has to add that itself during a
    /// sync, it fails to write the status afterwards.
    pub fn with_operators_finalizer(&self) -> Vec<String> {
        let added = Some(FINALIZER.to_owned()).filter(|it| !self.finalizers.contains(it));
        self.finalizers.iter().cloned().chain(added).collect()
    }

    /// What its StatefulSet needs, except for the credentials that the operator creates.
    pub fn needs(&self, settings: &Settings) -> Vec<Need> {
        // A sidecar of the spec replaces the configuration's of the same name.
        let sidecars = settings
            .sidecars
            .iter()
            .filter(|(name, _)| !self.sidecars.contains(name));
        let is_made = |need: &Need| {
            need.kind == Kind::Secret && settings.is_credential(&need.name, &self.id.name)
        };
        let all = settings
            .of_every_cluster
            .iter()
            .chain(sidecars.flat_map(|(_, needs)| needs))
            .chain(&self.references.needs);
        all.filter(|it| !is_made(it)).cloned().collect()
    }
}

fn list(items: &Value) -> impl Iterator<Item = &Value> {
    items.as_array().into_iter().flatten()
}

/// Of several variables with one name, in any case, the operator keeps the first.
fn first_of_each(variables: &Value) -> Vec<&Value> {
    let mut seen = HashSet::new();
    list(variables)
        .filter(|it| seen.insert(it["name"].as_str().map(str::to_lowercase)))
        .collect()
}

/// The references in those parts of `spec` that the operator copies into the StatefulSet.
fn references(spec: &Value) -> References {
    let postgres =
        json!({"name": "postgres", "env": first_of_each(&spec["env"]), "envFrom": spec["envFrom"]});
    // A sidecar in the spec is not a full container: it has no `envFrom`.
    let sidecars = list(&spec["sidecars"]).map(|it| json!({"name": it["name"], "env": it["env"]}));
    let first = if spec["initContainers"].is_null() {
        &spec["init_containers"]
    } else {
        &spec["initContainers"]
    };
    let first = list(first)
        .map(|it| json!({"name": it["name"], "env": it["env"], "envFrom": it["envFrom"]}));
    let mut taken = HashSet::from([DATA_DIRECTORY]);
    let volumes = list(&spec["additionalVolumes"])
        .filter(|it| it["mountPath"].as_str().is_none_or(|it| taken.insert(it)));
    let volumes = volumes.map(|volume| {
        let mut source = volume["volumeSource"]
            .as_object()
            .cloned()
            .unwrap_or_default();
        source.insert("name".to_owned(), volume["name"].clone());
        source.into()
    });

    let mut mistakes = Vec::new();
    let containers = [postgres].into_iter().chain(sidecars).chain(first);
    let containers: Vec<Container> = parse_each("container", containers, &mut mistakes);
    let volumes: Vec<Volume> = parse_each("volume", volumes, &mut mistakes);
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
    let ca = tls("secretName")
        .and(tls("caFile"))
        .and(secret("caSecretName"));
    found
        .needs
        .extend(secret("secretName").into_iter().chain(ca));
    // Do not wait for a Secret that a Service annotation names, such as OpenShift's serving
    // certificate. It appears only after the operator has created that Service.
    let of_services = [
        "serviceAnnotations",
        "masterServiceAnnotations",
        "replicaServiceAnnotations",
    ];
    let of_services = of_services
        .into_iter()
        .filter_map(|field| spec[field].as_object())
        .flat_map(|it| it.values());
    let named: HashSet<_> = of_services.filter_map(Value::as_str).collect();
    found
        .needs
        .retain(|need| !named.contains(need.name.as_str()));
    found
}

/// The CRD leaves these parts unchecked, and one that is malformed must not hide the others.
fn parse_each<T: DeserializeOwned>(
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
        let at = |path: &str, name: &str| json!({"mountPath": path, "volumeSource": {"secret": {"secretName": name}}});
        for (spec, names) in [
            (json!(null), &[][..]),
            (json!({"enableLogicalBackup": true}), &[]),
            (
                json!({"tls": {"caSecretName": "b", "caFile": "ca.crt"}}),
                &[],
            ),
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
                json!({"sidecars": [{"name": "s", "envFrom": [{"secretRef": {"name": "a"}}]}]}),
                &[],
            ),
            (
                json!({"tls": {"secretName": "a"}, "serviceAnnotations": {"example.com/certificate": "a"}}),
                &[],
            ),
            (json!({"init_containers": [{"env": env("a")}]}), &["a"]),
            (
                json!({"env": [{"name": "e", "value": "first"}, env("a")[0]]}),
                &[],
            ),
            (
                json!({"additionalVolumes": [at("/a", "a"), at("/a", "b"), at(DATA_DIRECTORY, "c")]}),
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
    fn a_sidecar_of_the_configuration_counts_unless_the_spec_replaces_it() {
        let sidecars =
            json!([{"name": "exporter", "envFrom": [{"secretRef": {"name": "login"}}]}, "odd"]);
        let settings = Settings::read(&json!({"configuration": {"sidecars": sidecars}}), "ops");
        let by = "envFrom of container exporter, a sidecar in postgres-operator's configuration";
        assert_eq!(
            cluster(json!({})).needs(&settings),
            [Need::new(Kind::Secret, "login", by)]
        );
        assert_eq!(
            cluster(json!({"sidecars": [{"name": "exporter"}]})).needs(&settings),
            []
        );
    }

    #[test]
    fn a_malformed_part_is_named_and_hides_no_other() {
        let volume =
            |name: &str, secret: Value| json!({"name": name, "volumeSource": {"secret": secret}});
        let references = cluster(
            json!({"additionalVolumes": [volume("bad", json!("a")), volume("good", json!({"secretName": "b"}))]}),
        )
        .references;
        assert_eq!(
            references.needs,
            [Need::new(Kind::Secret, "b", "volume good")]
        );
        assert!(references.mistakes[0].starts_with("volume \"bad\" cannot be read"));
    }
}
