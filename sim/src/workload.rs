//! A ReplicaSet whose Pods have one inline volume.

use std::time::Duration;

use keyrail_volume::{DRIVER, keys, options::Renewal};
use serde_json::{Value, json};

use crate::cluster::{CLASS, PASSWORD_SECRET};

pub const VOLUME: &str = "tls";

#[derive(Clone, Debug)]
pub struct Workload {
    pub name: String,
    pub namespace: &'static str,
    pub replicas: usize,
    pub renewal: Renewal,
    pub lifetime: Duration,
    /// A PKCS#12 store with its password in a Secret, in place of PEM files.
    pub has_keystore: bool,
}

impl Workload {
    /// Its certificates are PEM files that are renewed in place.
    pub fn new(name: &str, namespace: &'static str, replicas: usize, lifetime: Duration) -> Self {
        Self {
            name: name.to_owned(),
            namespace,
            replicas,
            renewal: Renewal::InPlace,
            lifetime,
            has_keystore: false,
        }
    }

    /// The name that its certificates must have.
    pub fn host(&self) -> String {
        format!("{}.{}.svc.cluster.local", self.name, self.namespace)
    }

    pub fn replica_set(&self) -> Value {
        json!({"spec": {"replicas": self.replicas}})
    }

    pub fn pod(&self, replica_set: &Value, node: &str) -> Value {
        let owner = json!({
            "apiVersion": "apps/v1",
            "kind": "ReplicaSet",
            "name": self.name,
            "uid": replica_set["metadata"]["uid"],
            "controller": true,
        });
        let volume = json!({"driver": DRIVER, "volumeAttributes": self.options()});
        let mount = json!({"name": VOLUME, "mountPath": "/tls"});
        json!({
            "metadata": {"ownerReferences": [owner]},
            "spec": {
                "nodeName": node,
                "serviceAccountName": "default",
                "restartPolicy": "Always",
                "terminationGracePeriodSeconds": 1,
                "containers": [{"name": "main", "volumeMounts": [mount]}],
                "volumes": [{"name": VOLUME, "csi": volume}],
            },
            "status": {"phase": "Pending"},
        })
    }

    pub fn options(&self) -> Value {
        let mut options = json!({
            keys::CLASS: CLASS,
            keys::SCOPE: format!("service={}", self.name),
            keys::LIFETIME: format!("{}s", self.lifetime.as_secs()),
            keys::RENEWAL: self.renewal,
        });
        if self.has_keystore {
            options[keys::FORMAT] = "tls-pkcs12".into();
            options[keys::PASSWORD_SECRET] = PASSWORD_SECRET.into();
        }
        options
    }
}
