//! What all of a simulation's machines share, and the objects that an administrator made.

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_api::secret_class::{ROTATE_CA, ROTATE_CA_WITHIN};
use keyrail_bus::Identity;
use keyrail_pki::Certificate;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    api::{Name, Selector, Store},
    audit::Audit,
    nats::Nats,
};

pub const SYSTEM: &str = "keyrail-system";
/// The default class, which the simulation defines before the issuer can.
pub const CLASS: &str = "tls";
pub const NAMESPACES: [&str; 2] = ["shop", "bank"];
pub const PASSWORD_SECRET: &str = "password";

pub struct Cluster {
    pub store: Arc<Store>,
    pub nats: Arc<Nats>,
    pub audit: Audit,
    pub directory: TempDir,
    /// csi-node's `--check-every`.
    pub check_every: Duration,
}

impl Cluster {
    /// The class's CAs last six times as long as its longest certificates.
    pub fn new(longest_certificate: Duration, check_every: Duration) -> Self {
        let cluster = Self {
            store: Arc::default(),
            nats: Arc::default(),
            audit: Audit::default(),
            // In memory if possible, since csi-node waits for the disk.
            directory: TempDir::new_in("/dev/shm")
                .or_else(|_| TempDir::new())
                .unwrap(),
            check_every,
        };
        for namespace in NAMESPACES.into_iter().chain([SYSTEM]) {
            cluster.create("namespaces", "", namespace, json!({}));
            let password = json!({"data": {"password": BASE64_STANDARD.encode("changeit")}});
            cluster.create("secrets", namespace, PASSWORD_SECRET, password);
        }
        let seconds = |time: Duration| format!("{}s", time.as_secs());
        let ca = json!({
            "secret": {"name": "ca", "namespace": SYSTEM},
            "autoGenerate": true,
            "caCertificateLifetime": seconds(longest_certificate * 6),
            "caCertificateRetirementDuration": seconds(longest_certificate / 8),
            "keyGeneration": {"ecdsa": {"curve": "P-256"}},
        });
        let backend = json!({"ca": ca, "maxCertificateLifetime": seconds(longest_certificate)});
        let class = json!({"spec": {"backend": {"autoTls": backend}}});
        cluster.create("secretclasses", "", CLASS, class);
        let trust = json!({"spec": {"secretClassName": CLASS}});
        cluster.create("truststores", NAMESPACES[0], CLASS, trust);
        cluster
    }

    pub fn create(&self, plural: &str, namespace: &str, name: &str, object: Value) -> Arc<Value> {
        let name = Name::new(plural, namespace, name);
        self.store.create(&name, object).unwrap()
    }

    /// The directory with a binary's bus identity.
    pub fn credentials(&self, identity: Identity) -> PathBuf {
        self.directory.path().join(format!("bus-{identity}"))
    }

    /// Keeps those directories equal to their Secrets, as kubelets do.
    pub async fn project_credentials(&self) {
        let mut changes = self.store.changes("secrets");
        while changes.changed().await.is_ok() {
            for identity in [Identity::Issuer, Identity::CsiNode, Identity::KeytabMaker] {
                let name = Name::new("secrets", SYSTEM, &format!("bus-{identity}"));
                let (secret, directory) = (self.store.get(&name), self.credentials(identity));
                fs::create_dir_all(&directory).unwrap();
                for (file, content) in secret
                    .iter()
                    .filter_map(|it| it["data"].as_object())
                    .flatten()
                {
                    let content = BASE64_STANDARD.decode(content.as_str().unwrap()).unwrap();
                    fs::write(directory.join(file), content).unwrap();
                }
            }
        }
    }

    /// The object in which the class publishes its trust, once it has.
    pub fn trust_store(&self) -> Option<Arc<Value>> {
        self.store
            .get(&Name::new("configmaps", NAMESPACES[0], CLASS))
    }

    /// The CAs in the class's TrustStore.
    pub fn trusted(&self) -> Vec<Certificate> {
        let store = self.trust_store().unwrap_or_default();
        let bundle = store["data"]["ca.crt"].as_str().unwrap_or_default();
        Certificate::all_from_pem(bundle.as_bytes()).unwrap_or_default()
    }

    /// Asks for a new CA, as `kubectl keyrail rotate-ca --within` does.
    pub fn rotate_ca(&self, within: Duration) {
        let annotations = json!({
            ROTATE_CA: self.store.version().to_string(),
            ROTATE_CA_WITHIN: format!("{}s", within.as_secs()),
        });
        let patch = json!({"metadata": {"annotations": annotations}});
        let class = Name::new("secretclasses", "", CLASS);
        self.store.patch(&class, patch).unwrap();
    }

    /// One key of a Secret.
    pub fn secret_text(&self, secret: &Name, key: &str) -> String {
        let secret = self.store.get(secret).unwrap();
        let bytes = BASE64_STANDARD.decode(secret["data"][key].as_str().unwrap());
        String::from_utf8(bytes.unwrap()).unwrap()
    }

    /// The reasons of the Events on a Pod.
    pub fn reasons_on(&self, pod_uid: &str) -> Vec<String> {
        let about = Selector::parse("", &format!("involvedObject.uid={pod_uid}"), "");
        let events = self.store.list("events", &about);
        let reasons = events.iter().filter_map(|event| event["reason"].as_str());
        reasons.map(str::to_owned).collect()
    }
}
