//! A stand-in for cert-manager, on the real API server: it signs one namespace's Certificates, and
//! reports as that does.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
pub use keyrail_e2e::kinds::{CERTIFICATE, CERTIFICATE_REQUEST as REQUEST};
use keyrail_e2e::{
    Cluster, Objects, Sandbox,
    kinds::{CRD, Kind, SECRET},
    name, text,
};
use keyrail_pki::{Authority, KeyType, Leaf, PrivateKey, Usage};
use keyrail_volume::address::Address;
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

const CERTIFICATE_NAME: &str = "cert-manager.io/certificate-name";
const NO_COMMON_NAME: &str = "Vault failed to sign certificate: the common_name field is required";

pub async fn install(cluster: &Cluster) {
    cluster.define(CERTIFICATE).await;
    cluster.define(REQUEST).await;
}

pub async fn uninstall(cluster: &Cluster) {
    for Kind(.., plural) in [CERTIFICATE, REQUEST] {
        cluster
            .all(CRD)
            .delete(&format!("{plural}.cert-manager.io"))
            .await;
        cluster
            .all(CRD)
            .until_gone(&format!("{plural}.cert-manager.io"))
            .await;
    }
}

#[derive(Clone, Copy)]
pub enum Mood {
    /// For so many seconds, whatever was asked for. It renews after a third of them.
    Signs(i64),
    /// As `Signs`, but only with a common name, like Vault's default role.
    SignsNamed(i64),
    AwaitsApproval,
    Pends(&'static str),
    Fails(&'static str),
}

pub struct Signer {
    mood: watch::Sender<Mood>,
    _task: AbortOnDropHandle<()>,
}

impl Signer {
    pub async fn start(sandbox: &Sandbox, mood: Mood) -> Self {
        install(&sandbox.cluster).await;
        let (now, (mood, moods)) = (Timestamp::now(), watch::channel(mood));
        let desk = Desk {
            ca: Authority::generate(
                "signer",
                KeyType::P256,
                now,
                now + SignedDuration::from_hours(48),
            )
            .unwrap(),
            certificates: sandbox.objects(CERTIFICATE),
            requests: sandbox.objects(REQUEST),
            secrets: sandbox.objects(SECRET),
        };
        let task = tokio::spawn(async move {
            let mut ticks = tokio::time::interval(Duration::from_millis(250));
            loop {
                ticks.tick().await;
                for certificate in desk
                    .certificates
                    .list()
                    .await
                    .iter()
                    .filter(|it| is_due(it))
                {
                    let mood = *moods.borrow();
                    desk.handle(certificate, mood).await;
                }
            }
        });
        Self {
            mood,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub fn now(&self, mood: Mood) {
        self.mood.send_replace(mood);
    }
}

fn is_due(certificate: &Value) -> bool {
    let status = &certificate["status"];
    let is_old = text(&status["renewalTime"])
        .parse()
        .is_ok_and(|time: Timestamp| time <= Timestamp::now());
    is_old || status["signedGeneration"] != certificate["metadata"]["generation"]
}

struct Desk {
    ca: Authority,
    certificates: Objects,
    requests: Objects,
    secrets: Objects,
}

impl Desk {
    async fn handle(&self, certificate: &Value, mood: Mood) {
        let (own, generation) = (name(certificate), &certificate["metadata"]["generation"]);
        let condition = |kind, status, reason, message| json!({"type": kind, "status": status, "reason": reason, "message": message, "observedGeneration": generation});
        let revision = certificate["status"]["revision"].as_u64().unwrap_or(0) + 1;
        let request = format!("{own}-{revision}");
        let mut annotations = certificate["metadata"]["annotations"].clone();
        annotations[CERTIFICATE_NAME] = own.into();
        annotations["cert-manager.io/certificate-revision"] = revision.to_string().into();
        // A request for an earlier spec is replaced.
        if self
            .requests
            .try_get(&request)
            .await
            .is_ok_and(|it| it["metadata"]["annotations"] != annotations)
        {
            self.requests.delete(&request).await;
        }
        if !self.requests.exists(&request).await {
            let metadata =
                json!({"labels": certificate["metadata"]["labels"], "annotations": annotations});
            self.requests
                .create(&request, json!({"metadata": metadata}))
                .await;
        }
        let unready = condition(
            "Ready",
            "False",
            "DoesNotExist",
            "Issuing certificate as Secret does not exist",
        );
        let issuing =
            json!({"conditions": [unready, condition("Issuing", "True", "DoesNotExist", "")]});
        let is_unnamed =
            matches!(mood, Mood::SignsNamed(_)) && certificate["spec"]["commonName"].is_null();
        let (of_request, status) = match if is_unnamed {
            Mood::Fails(NO_COMMON_NAME)
        } else {
            mood
        } {
            // Such a request has no condition at all.
            Mood::AwaitsApproval => {
                return drop(self.certificates.patch_status(own, issuing).await);
            }
            Mood::Pends(message) => (condition("Ready", "False", "Pending", message), issuing),
            Mood::Fails(message) => (
                condition("Ready", "False", "Failed", message),
                json!({"conditions": [unready, condition("Issuing", "False", "Failed", message)]}),
            ),
            Mood::Signs(seconds) | Mood::SignsNamed(seconds) => {
                let (expiry, ready) = (
                    self.sign(certificate, seconds).await,
                    condition("Ready", "True", "Ready", ""),
                );
                let renewal = expiry - SignedDuration::from_secs(seconds * 2 / 3);
                let status = json!({
                    "conditions": [ready], "notAfter": expiry, "renewalTime": renewal,
                    "revision": revision, "signedGeneration": generation,
                });
                (ready, status)
            }
        };
        let approved = condition("Approved", "True", "cert-manager.io", "");
        self.requests
            .patch_status(&request, json!({"conditions": [approved, of_request]}))
            .await;
        self.certificates.patch_status(own, status).await;
    }

    /// Writes the Secret, and returns when its certificate expires.
    async fn sign(&self, certificate: &Value, seconds: i64) -> Timestamp {
        let (spec, now) = (&certificate["spec"], Timestamp::now());
        let list = |field: &str| spec[field].as_array().into_iter().flatten().map(text);
        let ips = list("ipAddresses").map(|ip| Address::Ip(ip.parse().unwrap()));
        let key_type = match (
            text(&spec["privateKey"]["algorithm"]),
            spec["privateKey"]["size"].as_u64(),
        ) {
            ("RSA", Some(2048)) => KeyType::Rsa2048,
            ("ECDSA", Some(256)) => KeyType::P256,
            other => panic!("no test asks for {other:?}"),
        };
        let key = PrivateKey::generate(key_type).unwrap();
        let leaf = self.ca.sign(&Leaf {
            public_key: &key.public_key(),
            common_name: spec["commonName"].as_str().unwrap_or("leaf"),
            domain_components: &[],
            addresses: &Vec::from_iter(
                list("dnsNames")
                    .map(|name| Address::Dns(name.to_owned()))
                    .chain(ips),
            ),
            usage: Usage::Both,
            now,
            not_after: now + SignedDuration::from_secs(seconds),
        });
        let (leaf, ca, key) = (leaf.unwrap(), self.ca.certificate().to_pem(), key.to_pem());
        let files = json!({"tls.crt": leaf.to_pem(), "tls.key": key.expose_secret(), "ca.crt": ca});
        let mut secret = json!({"metadata": spec["secretTemplate"], "type": "kubernetes.io/tls", "stringData": files});
        secret["metadata"]["annotations"][CERTIFICATE_NAME] = name(certificate).into();
        if self
            .secrets
            .try_create(text(&spec["secretName"]), secret.clone())
            .await
            .is_err()
        {
            self.secrets.patch(text(&spec["secretName"]), secret).await;
        }
        leaf.not_after()
    }
}
