use std::{
    env, fs,
    path::{Path, PathBuf},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::{Client, Config, config::Kubeconfig};
use serde_json::{Value, json};

use crate::{
    Objects,
    kinds::{CRD, Kind, SECRET, SERVICE_ACCOUNT},
    text,
};

pub const SYSTEM: &str = "keyrail-system";
/// The address of `node1`, where the tests run. Only the dev cluster reaches it.
pub const NODE1_IP: &str = "10.200.0.11";

fn variable(name: &str) -> String {
    env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set: run this through `cargo xtask test`"))
}

/// False when Keyrail runs as plain processes, without root.
pub fn has_kubelet() -> bool {
    variable("KEYRAIL_E2E_MODE") == "cluster"
}

pub fn state_file(name: &str) -> PathBuf {
    Path::new(&variable("KEYRAIL_E2E_STATE")).join(name)
}

pub fn unique(stem: &str) -> String {
    format!("{stem}-{:08x}", fastrand::u32(..))
}

/// The API server, as one user sees it.
#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    config: Config,
}

impl Cluster {
    pub async fn as_admin() -> Self {
        Self::with(Kubeconfig::read_from(variable("KUBECONFIG")).unwrap()).await
    }

    pub async fn with(kubeconfig: Kubeconfig) -> Self {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let config = Config::from_custom_kubeconfig(kubeconfig, &Default::default())
            .await
            .unwrap();
        Self {
            client: config.clone().try_into().unwrap(),
            config,
        }
    }

    /// The usual client sends a request up to 15 more times after a 429, 503 or 504.
    pub fn client_without_retries(&self) -> Client {
        let mut config = self.config.clone();
        config.default_retry = false;
        config.try_into().unwrap()
    }

    pub fn all(&self, kind: Kind) -> Objects {
        Objects::new(self.client.clone(), kind, None)
    }

    pub fn within(&self, namespace: &str, kind: Kind) -> Objects {
        Objects::new(self.client.clone(), kind, Some(namespace))
    }

    /// The API server's host and port.
    pub fn address(&self) -> String {
        self.config.cluster_url.authority().unwrap().to_string()
    }

    /// The administrator's kubeconfig, for the API server at `address`, and as the holder of
    /// `token` if there is one.
    pub fn kubeconfig(&self, address: &str, token: Option<&str>) -> Kubeconfig {
        let mut kubeconfig = Kubeconfig::read_from(variable("KUBECONFIG")).unwrap();
        let cluster = kubeconfig.clusters[0].cluster.as_mut().unwrap();
        (cluster.server, cluster.tls_server_name) = (
            Some(format!("https://{address}")),
            Some("kubernetes".to_owned()),
        );
        if let Some(token) = token {
            kubeconfig.auth_infos[0].auth_info =
                serde_json::from_value(json!({"token": token})).unwrap();
        }
        kubeconfig
    }

    /// A token of one of Keyrail's ServiceAccounts, from the `spec` of a TokenRequest.
    pub async fn token(&self, account: &str, spec: Value) -> String {
        let answer = self
            .within(SYSTEM, SERVICE_ACCOUNT)
            .post_to(account, "token", json!({"spec": spec}))
            .await;
        text(&answer["status"]["token"]).to_owned()
    }

    pub async fn secret_value(&self, namespace: &str, name: &str, key: &str) -> Vec<u8> {
        BASE64_STANDARD
            .decode(text(
                &self.within(namespace, SECRET).get(name).await["data"][key],
            ))
            .unwrap()
    }

    /// Writes a Secret's keys as files, as the kubelet would.
    pub async fn copy_secret(&self, namespace: &str, name: &str, directory: &Path) {
        fs::create_dir_all(directory).unwrap();
        for (key, value) in self.within(namespace, SECRET).get(name).await["data"]
            .as_object()
            .unwrap()
        {
            fs::write(
                directory.join(key),
                BASE64_STANDARD.decode(text(value)).unwrap(),
            )
            .unwrap();
        }
    }

    /// Installs a CRD that takes any content, in place of an operator's own. It stays.
    pub async fn define(&self, kind: Kind) {
        let (group, version) = kind.0.split_once('/').unwrap();
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let version = json!({"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
        let names = json!({"kind": kind.1, "plural": kind.2});
        let crd = json!({"spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [version]}});
        match self
            .all(CRD)
            .try_create(&format!("{}.{group}", kind.2), crd)
            .await
        {
            Err(error) if !error.is_conflict() => panic!("cannot define {kind:?}: {error}"),
            _ => {
                crate::until("the CRD", async || {
                    self.within(SYSTEM, kind)
                        .try_list(&Default::default())
                        .await
                        .is_ok()
                })
                .await
            }
        }
    }

    pub fn bus_url(&self) -> String {
        env::var("KEYRAIL_E2E_BUS_URL").unwrap_or_else(|_| format!("tls://nats.{SYSTEM}.svc:4222"))
    }
}

/// Runs clean-up from a `Drop`, where the test's own runtime cannot be waited on.
pub(crate) fn tidy_up(work: impl AsyncFnOnce(Cluster) + Send) {
    std::thread::scope(|scope| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        // A failure has been printed, and must not turn one failed test into an abort.
        let _ = scope
            .spawn(move || runtime.block_on(async { work(Cluster::as_admin().await).await }))
            .join();
    });
}
