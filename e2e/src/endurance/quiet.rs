//! A quiet tenant, with short-lived certificates in volumes and on a socket, a Pod for the
//! restarter, and distributed trust.

use std::{
    cell::{Cell, RefCell},
    collections::HashSet,
    fs,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::join_all;
use jiff::Timestamp;
use keyrail_pki::Certificate;
use kube::api::ListParams;
use serde_json::{Value, json};

use super::churn;
use crate::{
    PodSpec, Sandbox, Starts, Volume, eventually, is_ready,
    kinds::{CLUSTER_TRUST_STORE, CONFIG_MAP, DEPLOYMENT, NAMESPACE, SECRET},
    node_files::on_node,
    pod_certificate::{signing_class, until_signer},
    socket::Socket,
    text, uid,
    vault::Vault,
};

const LIFETIME: (&str, &str) = ("backend.autotls.cert.lifetime", "60s");
/// The name of the ClusterTrustStore's ConfigMaps, and the label of the namespaces that get one.
pub const TRUST: &str = "endurance-trust";
const RESTARTED: &str = "restarted";

pub struct Quiet {
    pub vault: Vault,
    pub classes: Classes,
    certificates: Vec<Watched>,
    /// Whether every part is up.
    is_calm: Cell<bool>,
    /// The certificates that were still in place when they expired, by source and expiry.
    expired: RefCell<HashSet<(&'static str, Timestamp)>>,
    sandbox: Sandbox,
    /// Each holds a class's CA.
    _others: [Sandbox; 2],
}

pub struct Classes {
    /// It serves sockets, and has a new CA every five minutes. The ClusterTrustStore follows it.
    pub rotating: String,
    pub under_vault: String,
    /// It signs Pod certificates.
    pub signer: String,
}

struct Watched {
    what: &'static str,
    source: Source,
    /// Of the last one seen. A program keeps its SVID while the socket does not answer.
    expiry: Cell<Timestamp>,
    renewals: Cell<usize>,
}

enum Source {
    File(PathBuf),
    Socket(Socket),
}

impl Source {
    fn file(pod: &Value) -> Self {
        let volume = Volume::of(pod, "tls");
        Self::File(on_node(
            text(&pod["spec"]["nodeName"]),
            volume.0.join("tls.crt"),
        ))
    }

    async fn expiry(&self) -> Option<Timestamp> {
        let certificate = match self {
            Self::File(path) => Certificate::from_pem(&fs::read(path).unwrap()),
            Self::Socket(socket) => {
                let fetch = async {
                    let client = spiffe::WorkloadApiClient::connect_to(socket.address()).await;
                    client.ok()?.fetch_x509_svid().await.ok()
                };
                let svid = tokio::time::timeout(Duration::from_secs(1), fetch)
                    .await
                    .ok()??;
                Certificate::from_der(svid.leaf().as_bytes().to_vec())
            }
        };
        Some(certificate.unwrap().not_after())
    }
}

impl Quiet {
    /// Its Pods that check their own files leave their names in `shared` if those are ever bad.
    pub async fn start(shared: &Starts) -> Self {
        let (sandbox, of_vault, of_signer) =
            tokio::join!(Sandbox::new(), Sandbox::new(), Sandbox::new());
        let vault = Vault::start(&of_vault).await;
        let classes = Classes::create(&sandbox, &of_vault, &vault, &of_signer).await;
        distribute_trust(&sandbox, &classes.rotating).await;
        deploy_restarted(&sandbox, shared).await;

        let under_vault = [LIFETIME, ("class", &classes.under_vault)];
        let pods = [
            (
                "a volume on node1",
                PodSpec::new("one").on("node1").inline("tls", &[LIFETIME]),
            ),
            (
                "a volume on node2",
                PodSpec::new("two").on("node2").inline("tls", &[LIFETIME]),
            ),
            (
                "a volume under Vault",
                PodSpec::new("vault")
                    .on("node2")
                    .inline("tls", &under_vault),
            ),
            (
                "a socket",
                PodSpec::new("socket")
                    .on("node1")
                    .socket(Some(&classes.rotating)),
            ),
        ];
        let watch = async |(what, pod): (&'static str, PodSpec)| {
            let has_socket = pod.name == "socket";
            let pod = sandbox.until_ready(&sandbox.create(pod).await).await;
            let source = if has_socket {
                Source::Socket(Socket::in_pod(&pod))
            } else {
                Source::file(&pod)
            };
            let expiry = eventually(what, async || {
                source.expiry().await.context("it has no certificate")
            })
            .await;
            Watched {
                what,
                source,
                expiry: expiry.into(),
                renewals: Cell::default(),
            }
        };
        let certificates = join_all(pods.map(watch)).await;
        Self {
            vault,
            classes,
            certificates,
            is_calm: Cell::new(false),
            expired: RefCell::default(),
            sandbox,
            _others: [of_vault, of_signer],
        }
    }

    /// Returns how many certificates were renewed, and those that expired while a part was down.
    pub async fn watch(&self, is_over: &Cell<bool>) -> (usize, Vec<&'static str>) {
        while !is_over.get() {
            for Watched {
                what,
                source,
                expiry,
                renewals,
            } in &self.certificates
            {
                let now = Timestamp::now();
                let seen = source.expiry().await.unwrap_or(expiry.get());
                renewals.update(|count| count + usize::from(expiry.replace(seen) != seen));
                if seen < now && self.expired.borrow_mut().insert((what, seen)) {
                    assert!(
                        !self.is_calm.get(),
                        "the certificate of {what} expired at {seen}, with every part up"
                    );
                }
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        let expired = self
            .expired
            .borrow()
            .iter()
            .map(|(what, _)| *what)
            .collect();
        (
            self.certificates.iter().map(|it| it.renewals.get()).sum(),
            expired,
        )
    }

    /// With every part up and the hostile tenant at work, waits until each certificate has been
    /// replaced, the restarter has replaced a Pod, and the distributed trust is current.
    /// [`Self::watch`] must be running.
    pub async fn live_through_calm(&self) {
        self.is_calm.set(true);
        let renewals = || self.certificates.iter().map(|it| it.renewals.get());
        let before: Vec<_> = renewals().collect();
        let first = eventually("a Pod for the restarter", async || {
            self.restarted_pod().await
        })
        .await;
        eventually("the quiet tenant to be served", async || {
            for (watched, then) in self.certificates.iter().zip(&before) {
                ensure!(
                    watched.renewals.get() > *then,
                    "{} is not renewed",
                    watched.what
                );
            }
            ensure!(
                self.restarted_pod().await? != first,
                "the restarter has replaced no Pod"
            );
            self.check_trust().await
        })
        .await;
        self.is_calm.set(false);
    }

    async fn restarted_pod(&self) -> Result<String> {
        let labelled = ListParams::default().labels(&format!("app={RESTARTED}"));
        let pods = self.sandbox.pods().try_list(&labelled).await?;
        let serving = pods
            .iter()
            .find(|it| is_ready(it) && it["metadata"]["deletionTimestamp"].is_null());
        Ok(uid(serving.context("its Deployment has no ready Pod")?).to_owned())
    }

    async fn check_trust(&self) -> Result<()> {
        let sandbox = &self.sandbox;
        let copy = sandbox.objects(CONFIG_MAP).try_get(TRUST).await?;
        let copied = Certificate::all_from_pem(text(&copy["data"]["ca.crt"]).as_bytes())?;
        let secret = sandbox.objects(SECRET).try_get("ca").await?;
        let stored = secret["data"]
            .as_object()
            .context("the CA's Secret is empty")?;
        for (key, pem) in stored.iter().filter(|(key, _)| key.ends_with(".crt")) {
            let ca = Certificate::from_pem(&BASE64_STANDARD.decode(text(pem))?)?;
            ensure!(
                ca.not_after() < Timestamp::now() || copied.contains(&ca),
                "the ConfigMap lacks {key}"
            );
        }
        Ok(())
    }
}

impl Classes {
    async fn create(
        home: &Sandbox,
        of_vault: &Sandbox,
        vault: &Vault,
        of_signer: &Sandbox,
    ) -> Self {
        let mut spec = home.spiffe_spec(json!({"x509Lifetime": "60s"}));
        let ca = &mut spec["backend"]["autoTls"]["ca"];
        ca["caCertificateLifetime"] = "10m".into();
        ca["caCertificateRetirementDuration"] = "0s".into();
        let rotating = home.class(spec).await;
        home.until_class(&rotating, "Serving").await;

        let mut spec = vault.spec();
        spec["intermediateLifetime"] = "8m".into();
        let under_vault = of_vault
            .quick_class(json!({"ca": {"autoGenerate": false, "vault": spec}}))
            .await;
        of_vault.until_class(&under_vault, "Serving").await;

        let signer = signing_class(of_signer, json!({})).await;
        until_signer(of_signer, &signer, "Signing").await;
        Self {
            rotating,
            under_vault,
            signer,
        }
    }
}

async fn distribute_trust(sandbox: &Sandbox, class: &str) {
    let labels = json!({TRUST: "true"});
    let spec = json!({"secretClassNames": [class], "namespaceSelector": {"matchLabels": labels}});
    sandbox
        .create_cluster_wide(CLUSTER_TRUST_STORE, TRUST, json!({"spec": spec}))
        .await;
    sandbox
        .cluster
        .all(NAMESPACE)
        .patch(&sandbox.namespace, json!({"metadata": {"labels": labels}}))
        .await;
}

/// A Pod that is due for a restart after 40 s.
async fn deploy_restarted(sandbox: &Sandbox, shared: &Starts) {
    let options = [
        ("keyrail.dev/renewal", "restart"),
        ("backend.autotls.cert.lifetime", "4m"),
        ("backend.autotls.cert.restart-buffer", "200s"),
        ("backend.autotls.cert.jitter-factor", "0"),
    ];
    let pod = churn::checking(RESTARTED, shared, false).inline("tls", &options);
    sandbox
        .objects(DEPLOYMENT)
        .create(RESTARTED, pod.workload())
        .await;
}
