//! A real Vault on `node1`, set up as docs/vault.md says. Only the dev cluster reaches it.

use std::{
    fs::{self, File},
    net::TcpListener,
    path::Path,
    process::{Child, Command},
    sync::Mutex,
};

use anyhow::{Context, Result};
use keyrail_pki::Certificate;
use rustix::process::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    NODE1_IP, SYSTEM, Sandbox, eventually,
    kinds::{CLUSTER_ROLE_BINDING, CONFIG_MAP, SERVICE_ACCOUNT},
    openssl, output, text, unique,
};

const MANUAL: &str = include_str!("../../docs/vault.md");

/// The manual's policy.
pub fn policy() -> &'static str {
    MANUAL
        .split("<<'POLICY'")
        .nth(1)
        .unwrap()
        .split("POLICY")
        .next()
        .unwrap()
}

/// The manual's only command that starts with `words`.
fn step(words: &str) -> &'static str {
    let mut commands = MANUAL
        .lines()
        .filter_map(|line| line.strip_prefix("vault "));
    commands.find(|command| command.starts_with(words)).unwrap()
}

pub struct Vault {
    pub address: String,
    namespace: String,
    directory: TempDir,
    server: Mutex<Child>,
    root_token: String,
    unseal_key: String,
}

impl Vault {
    pub async fn start(sandbox: &Sandbox) -> Self {
        let mut vault = Self::launch(sandbox);
        let init = eventually("Vault to start", async || {
            let init = vault
                .try_run("operator init -key-shares=1 -key-threshold=1")
                .await;
            init.with_context(|| vault.read("log"))
        })
        .await;
        vault.root_token = text(&init["root_token"]).to_owned();
        vault.unseal_key = text(&init["unseal_keys_b64"][0]).to_owned();
        vault.unseal().await;

        vault.run(step("secrets enable")).await;
        vault.new_root().await;
        vault.allow(policy()).await;
        vault.accept_the_issuer(sandbox).await;
        let server_ca = json!({"data": {"ca.crt": vault.read("ca.crt")}});
        sandbox
            .objects(CONFIG_MAP)
            .create("vault-ca", server_ca)
            .await;
        vault
    }

    fn launch(sandbox: &Sandbox) -> Self {
        let directory = TempDir::new_in("/run").unwrap();
        let path = directory.path();
        let request = "req -x509 -config /dev/null -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:P-256";
        for rest in [
            "-keyout ca.key -out ca.crt -subj /CN=ca -addext basicConstraints=critical,CA:TRUE"
                .to_owned(),
            format!(
                "-keyout tls.key -out tls.crt -subj /CN=vault -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:{NODE1_IP}"
            ),
        ] {
            openssl::run(path, &format!("{request} {rest}")).unwrap();
        }
        let ports = [(); 2].map(|()| TcpListener::bind((NODE1_IP, 0)).unwrap());
        let [api, peers] = ports.map(|it| it.local_addr().unwrap().to_string());
        // Raft, because only a server with leader election can be a standby.
        let config = json!({
            "storage": {"raft": {"path": path, "performance_multiplier": 1}},
            "listener": {"tcp": {"address": api, "cluster_address": peers, "tls_cert_file": "tls.crt", "tls_key_file": "tls.key"}},
            "api_addr": format!("https://{api}"),
            "cluster_addr": format!("https://{peers}"),
            "disable_mlock": true,
        });
        fs::write(path.join("config.json"), config.to_string()).unwrap();
        Self {
            address: format!("https://{api}"),
            namespace: sandbox.namespace.clone(),
            server: spawn(path).into(),
            directory,
            root_token: String::new(),
            unseal_key: String::new(),
        }
    }

    async fn accept_the_issuer(&self, sandbox: &Sandbox) {
        let binding = json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "system:auth-delegator"},
            "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": self.namespace}],
        });
        sandbox
            .create_cluster_wide(CLUSTER_ROLE_BINDING, &unique("vault"), binding)
            .await;
        let accounts = sandbox.objects(SERVICE_ACCOUNT);
        let reviewer = accounts
            .post_to(
                "default",
                "token",
                json!({"spec": {"expirationSeconds": 86_400}}),
            )
            .await;
        let config_maps = sandbox.objects(CONFIG_MAP);
        let ca = config_maps
            .until("kube-root-ca.crt", "to be made", |_| true)
            .await;
        self.write("reviewer", text(&reviewer["status"]["token"]));
        self.write("kubernetes.crt", text(&ca["data"]["ca.crt"]));
        self.run("auth enable kubernetes").await;
        self.run(&format!(
            "write auth/kubernetes/config kubernetes_host=https://{} kubernetes_ca_cert=@kubernetes.crt token_reviewer_jwt=@reviewer",
            sandbox.cluster.address()
        ))
        .await;
        self.accept_audience(&self.audience()).await;
    }

    pub fn audience(&self) -> String {
        self.address.replace("https://", "vault.keyrail.dev/")
    }

    /// Writes the issuer's role.
    pub async fn accept_audience(&self, audience: &str) {
        self.run(&format!(
            "write auth/kubernetes/role/keyrail bound_service_account_names=issuer bound_service_account_namespaces={SYSTEM} \
             audience={audience} token_policies=keyrail token_ttl=1m"
        ))
        .await;
    }

    /// A class's `ca.vault`.
    pub fn spec(&self) -> Value {
        let server_ca = json!({"configMap": {"namespace": self.namespace, "name": "vault-ca"}});
        json!({"address": self.address, "serverCa": server_ca, "role": "keyrail"})
    }

    /// Makes a root, and makes it the default issuer.
    pub async fn new_root(&self) -> Certificate {
        let name = unique("root");
        self.run("secrets tune -max-lease-ttl=87600h pki").await;
        let root = self
            .run(&format!("write pki/root/rotate/internal common_name={name} issuer_name={name} key_type=ec ttl=8760h"))
            .await;
        self.run(step("secrets tune")).await;
        self.run(&format!("write pki/config/issuers default={name}"))
            .await;
        Certificate::from_pem(text(&root["data"]["certificate"]).as_bytes()).unwrap()
    }

    pub async fn root(&self) -> Certificate {
        let root = self.run("read pki/issuer/default").await;
        Certificate::from_pem(text(&root["data"]["certificate"]).as_bytes()).unwrap()
    }

    /// Replaces the policy of the issuer's role.
    pub async fn allow(&self, policy: &str) {
        self.write("policy.hcl", policy);
        self.run("policy write keyrail policy.hcl").await;
    }

    pub fn process(&self) -> Pid {
        Pid::from_child(&self.server.lock().unwrap())
    }

    /// Kills it, and starts it again. It is sealed then.
    pub fn crash(&self) {
        let mut server = self.server.lock().unwrap();
        end(&mut server);
        *server = spawn(self.directory.path());
    }

    pub async fn seal(&self) {
        self.run("operator seal").await;
    }

    pub async fn unseal(&self) {
        let unseal = format!("operator unseal {}", self.unseal_key);
        eventually("Vault to be unsealed", async || self.try_run(&unseal).await).await;
        eventually("Vault to lead", async || self.try_run("secrets list").await).await;
    }

    pub async fn run(&self, words: &str) -> Value {
        self.try_run(words).await.unwrap()
    }

    /// Runs the client as root, with `words` split at spaces. The result is null if it is no JSON.
    pub async fn try_run(&self, words: &str) -> Result<Value> {
        self.try_run_as(&self.root_token, words).await
    }

    pub async fn try_run_as(&self, token: &str, words: &str) -> Result<Value> {
        let mut command = Command::new("vault");
        command
            .args(words.split_whitespace())
            .current_dir(&self.directory);
        command.envs([
            ("VAULT_ADDR", self.address.as_str()),
            ("VAULT_CACERT", "ca.crt"),
            ("VAULT_FORMAT", "json"),
            ("VAULT_MAX_RETRIES", "0"),
            ("VAULT_TOKEN", token),
        ]);
        command.env("HOME", self.directory.path());
        let said = tokio::task::spawn_blocking(move || output(&mut command)).await??;
        Ok(serde_json::from_str(&said).unwrap_or_default())
    }

    /// From now on, keeps every token that anyone logs in with, as a hostile server would.
    pub async fn record_logins(&self) {
        let log = self.directory.path().join("audit");
        self.run(&format!(
            "audit enable file file_path={} log_raw=true",
            log.display()
        ))
        .await;
    }

    pub fn recorded_logins(&self) -> Vec<String> {
        let token = |line| {
            let entry: Value = serde_json::from_str(line).ok()?;
            Some(entry["request"]["data"]["jwt"].as_str()?.to_owned())
        };
        self.read("audit").lines().filter_map(token).collect()
    }

    /// Logs in as the issuer would, and returns Vault's token.
    pub async fn log_in(&self, jwt: &str) -> Result<String> {
        let answer = self
            .try_run(&format!(
                "write auth/kubernetes/login role=keyrail jwt={jwt}"
            ))
            .await?;
        Ok(text(&answer["auth"]["client_token"]).to_owned())
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.directory.path().join(file)).unwrap()
    }

    pub fn write(&self, file: &str, text: &str) {
        fs::write(self.directory.path().join(file), text).unwrap();
    }
}

impl Drop for Vault {
    fn drop(&mut self) {
        end(self.server.get_mut().unwrap());
    }
}

fn spawn(directory: &Path) -> Child {
    let log = File::create(directory.join("log")).unwrap();
    let mut server = Command::new("vault");
    server
        .args(["server", "-config=config.json"])
        .current_dir(directory);
    server.stdout(log.try_clone().unwrap()).stderr(log);
    server.spawn().unwrap()
}

fn end(server: &mut Child) {
    let _ = server.kill();
    let _ = server.wait();
}
