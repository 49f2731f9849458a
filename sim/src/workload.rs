//! A Deployment whose Pods have one inline volume.

use std::time::Duration;

use keyrail_volume::{DRIVER, keys, options::RenewalMode};
use serde_json::{Value, json};

use crate::{backend::Backend, cluster::PASSWORD_SECRET};

pub const VOLUME: &str = "tls";

#[derive(Clone, Debug)]
pub struct Workload {
    pub name: String,
    pub namespace: &'static str,
    pub replicas: usize,
    pub backend: Backend,
    /// `None` sets no option.
    pub renewal: Option<RenewalMode>,
    pub program: Program,
    pub lifetime: Duration,
    /// A PKCS#12 store with its password in a Secret, in place of PEM files.
    pub has_keystore: bool,
}

/// What a Pod does with its files, after it has read them all at its start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    /// It reads them all at each step.
    Rereads,
    /// It reads all but its trust at each step.
    RereadsKey,
    ReadsOnce,
    /// So does it, while a sidecar reads them all at each step.
    BesideSidecar,
    /// It would reload on its signal, which the simulation's nodes do not send.
    AwaitsSignal,
}

impl Workload {
    /// Its certificates are PEM files, which its program reads again and again.
    pub fn new(name: &str, namespace: &'static str, replicas: usize, lifetime: Duration) -> Self {
        Self {
            name: name.to_owned(),
            namespace,
            replicas,
            backend: Backend::AutoTls,
            renewal: None,
            program: Program::Rereads,
            lifetime,
            has_keystore: false,
        }
    }

    /// Whether Keyrail may ever replace one of its Pods.
    pub fn may_be_restarted(&self) -> bool {
        match self.renewal {
            Some(RenewalMode::Restart) => true,
            Some(RenewalMode::InPlace) => false,
            _ => self.program != Program::Rereads && self.backend.expires(),
        }
    }

    /// The name that its certificates must have.
    pub fn host(&self) -> String {
        format!("{}.{}.svc.cluster.local", self.name, self.namespace)
    }

    pub fn deployment(&self) -> Value {
        let strategy = json!({"rollingUpdate": {"maxSurge": "25%"}});
        let spec = json!({"replicas": self.replicas, "strategy": strategy});
        json!({"spec": spec, "status": {"observedGeneration": 1}})
    }

    pub fn replica_set(&self, deployment: &Value) -> Value {
        let owners = [self.owner("Deployment", deployment)];
        json!({"metadata": {"ownerReferences": owners}, "spec": {"replicas": self.replicas}})
    }

    fn owner(&self, kind: &str, object: &Value) -> Value {
        let uid = &object["metadata"]["uid"];
        json!({"apiVersion": "apps/v1", "kind": kind, "name": self.name, "uid": uid, "controller": true})
    }

    pub fn pod(&self, replica_set: &Value, node: &str) -> Value {
        let volume = json!({"driver": DRIVER, "volumeAttributes": self.options()});
        let container =
            |name| json!({"name": name, "volumeMounts": [{"name": VOLUME, "mountPath": "/tls"}]});
        let mut containers = vec![container("main")];
        containers.extend((self.program == Program::BesideSidecar).then(|| container("sidecar")));
        json!({
            "metadata": {
                "labels": {"pod-template-hash": "1"},
                "ownerReferences": [self.owner("ReplicaSet", replica_set)],
            },
            "spec": {
                "nodeName": node,
                "serviceAccountName": "default",
                "restartPolicy": "Always",
                "terminationGracePeriodSeconds": 1,
                "containers": containers,
                "volumes": [{"name": VOLUME, "csi": volume}],
            },
            "status": {"phase": "Pending"},
        })
    }

    pub fn options(&self) -> Value {
        let mut options = json!({
            keys::CLASS: self.backend.class(),
            keys::SCOPE: format!("service={}", self.name),
            keys::LIFETIME: format!("{}s", self.lifetime.as_secs()),
        });
        if let Some(renewal) = self.renewal {
            options[keys::RENEWAL] = json!(renewal);
        }
        if self.program == Program::AwaitsSignal {
            options[keys::RELOAD_SIGNAL] = "SIGHUP".into();
        }
        if self.has_keystore {
            options[keys::FORMAT] = "tls-pkcs12".into();
            options[keys::PASSWORD_SECRET] = PASSWORD_SECRET.into();
        }
        options
    }

    /// Its trust, if it has any, comes last.
    pub fn file_names(&self) -> &'static [&'static str] {
        match self.backend {
            _ if self.has_keystore => &["keystore.p12", "truststore.p12"],
            Backend::AutoTls | Backend::CopiedCertificate | Backend::CertManager => {
                &["tls.crt", "tls.key", "ca.crt"]
            }
            Backend::CopiedPassword => &["password"],
            Backend::Kerberos => &["keytab", "krb5.conf"],
        }
    }
}
