use std::path::Path;

use jiff::Timestamp;
use keyrail_volume::DRIVER;
use serde_json::{Value, json};

/// Volume options. A key without a `/` gets Stackable's prefix, and the class is `tls` unless one
/// is given.
pub type Options<'a> = &'a [(&'a str, &'a str)];

fn spelt_out(options: Options<'_>) -> Value {
    let full = |key: &str| {
        if key.contains('/') {
            key.to_owned()
        } else {
            format!("{DRIVER}/{key}")
        }
    };
    [("class", "tls")]
        .iter()
        .chain(options)
        .map(|(key, value)| (full(key), *value))
        .collect()
}

pub fn is_ready(pod: &Value) -> bool {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

/// The earliest restart time among the Pod's annotations.
pub fn restart_time(pod: &Value) -> Option<Timestamp> {
    let annotations = pod["metadata"]["annotations"].as_object()?.iter();
    let times =
        annotations.filter(|(key, _)| key.starts_with("restarter.stackable.tech/expires-at."));
    times
        .filter_map(|(_, time)| time.as_str()?.parse().ok())
        .min()
}

/// A Pod that sleeps on `node1`, as user and group 1000, with each volume mounted at `/<its name>`.
#[derive(Clone)]
pub struct PodSpec {
    pub name: String,
    pub manifest: Value,
}

impl PodSpec {
    pub fn new(name: impl Into<String>) -> Self {
        let container = json!({"name": "main", "image": "localhost/openssl:dev", "command": ["sleep", "infinity"], "volumeMounts": []});
        let spec = json!({
            "nodeSelector": {"kubernetes.io/hostname": "node1"},
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 1,
            "securityContext": {"runAsUser": 1000, "runAsGroup": 1000, "fsGroup": 1000},
            "containers": [container],
            "volumes": [],
        });
        Self {
            name: name.into(),
            manifest: json!({"spec": spec}),
        }
    }

    /// Sets a field of the `spec`.
    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.manifest["spec"][field] = value.into();
        self
    }

    pub fn on(self, node: &str) -> Self {
        self.with("nodeSelector", Value::Null)
            .with("nodeName", node)
    }

    /// Unlike [`Self::on`], this goes through the scheduler.
    pub fn scheduled_on(self, node: &str) -> Self {
        self.with("nodeSelector", json!({"kubernetes.io/hostname": node}))
    }

    pub fn running(mut self, script: &str) -> Self {
        self.manifest["spec"]["containers"][0]["command"] = json!(["sh", "-ec", script]);
        self
    }

    /// Runs a shell that logs the name of each reload signal that it gets. It logs `ready` first.
    pub fn logging_signals(self) -> Self {
        self.running("for s in HUP USR1 USR2; do trap \"echo $s\" $s; done; echo ready; while :; do sleep 1000 & wait || :; done")
    }

    pub fn volume(mut self, name: &str, kind: &str, source: Value) -> Self {
        let spec = &mut self.manifest["spec"];
        spec["volumes"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": name, kind: source}));
        let mounts = spec["containers"][0]["volumeMounts"]
            .as_array_mut()
            .unwrap();
        mounts.push(json!({"name": name, "mountPath": format!("/{name}")}));
        self
    }

    pub fn inline(self, name: &str, options: Options<'_>) -> Self {
        self.volume(
            name,
            "csi",
            json!({"driver": DRIVER, "volumeAttributes": spelt_out(options)}),
        )
    }

    /// An ephemeral claim, as Stackable's operators write it.
    pub fn claim(self, name: &str, options: Options<'_>) -> Self {
        let spec = json!({"storageClassName": DRIVER, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}});
        let template = json!({"metadata": {"annotations": spelt_out(options)}, "spec": spec});
        self.volume(name, "ephemeral", json!({"volumeClaimTemplate": template}))
    }

    /// Adds the listener volume `listener`.
    pub fn with_listener(self) -> Self {
        self.volume(
            "listener",
            "persistentVolumeClaim",
            json!({"claimName": "listener"}),
        )
    }

    /// A Deployment, StatefulSet, DaemonSet or ReplicaSet of such Pods, labelled `app=<name>`.
    pub fn workload(&self) -> Value {
        let metadata = json!({"labels": {"app": self.name}});
        let template = json!({"metadata": metadata, "spec": self.manifest["spec"]});
        json!({"metadata": metadata, "spec": {"selector": {"matchLabels": metadata["labels"]}, "template": template}})
    }

    /// Shares a directory of the node as `/host`.
    pub fn sharing(self, directory: &Path) -> Self {
        self.volume("host", "hostPath", json!({"path": directory}))
    }
}
