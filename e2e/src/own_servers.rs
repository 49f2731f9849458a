//! A NATS, issuers and resolvers of one test's own, as plain processes that it may stop, freeze and
//! cut off while other tests run.

use std::{
    fs::{self, File},
    net::TcpListener,
    path::PathBuf,
    process::{Child, Command},
};

use keyrail_bus::{Bus, Identity};
use rustix::process::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    Cluster, FakeNode, Process, Relay, SYSTEM, Sandbox,
    kinds::{CLUSTER_ROLE_BINDING, SERVICE_ACCOUNT},
    leaks::leak_in,
    process::LOG_LEVEL,
    text, unique,
};

const BINARIES: [&str; 2] = ["issuer", "listener-resolver"];

/// The servers use the installed bus credentials and ClusterRoles. They lack the issuer's Role, so
/// none can take the Lease or log in to a Vault, and the installed issuer still keeps their classes.
/// Dropping this fails the test if one of them has logged a secret.
pub struct OwnServers {
    /// The servers' only way to the API server.
    pub api: Relay,
    cluster: Cluster,
    port: u16,
    nats: Option<Child>,
    directory: TempDir,
}

impl OwnServers {
    /// Starts only NATS.
    pub async fn new(sandbox: &Sandbox) -> Self {
        let cluster = sandbox.cluster.clone();
        let free = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut servers = Self {
            api: Relay::to(cluster.address()).await,
            cluster,
            port: free.local_addr().unwrap().port(),
            nats: None,
            directory: TempDir::new().unwrap(),
        };
        for identity in BINARIES.into_iter().chain(["nats"]) {
            let (secret, place) = (format!("bus-{identity}"), servers.path(identity));
            servers.cluster.copy_secret(SYSTEM, &secret, &place).await;
        }
        for binary in BINARIES {
            servers.write_kubeconfig(sandbox, binary).await;
        }
        drop(free);
        servers.start_nats();
        servers
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    async fn write_kubeconfig(&self, sandbox: &Sandbox, binary: &str) {
        let accounts = sandbox.objects(SERVICE_ACCOUNT);
        accounts.create(binary, json!({})).await;
        let binding = json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": format!("keyrail-{binary}")},
            "subjects": [{"kind": "ServiceAccount", "name": binary, "namespace": sandbox.namespace}],
        });
        sandbox
            .create_cluster_wide(CLUSTER_ROLE_BINDING, &unique(binary), binding)
            .await;
        let answer = accounts.post_to(binary, "token", json!({"spec": {}})).await;
        let token = text(&answer["status"]["token"]);
        let kubeconfig = self.cluster.kubeconfig(&self.api.address, Some(token));
        let kubeconfig = serde_json::to_string(&kubeconfig).unwrap();
        fs::write(self.path(&format!("{binary}.kubeconfig")), kubeconfig).unwrap();
    }

    fn bus_url(&self) -> String {
        format!("tls://localhost:{}", self.port)
    }

    /// It does not wait: clients connect as soon as they can.
    pub fn start_nats(&mut self) {
        self.stop_nats();
        let mut nats = Command::new("nats-server");
        nats.args(["-c", "nats.conf", "-a", "127.0.0.1", "-p"])
            .arg(self.port.to_string())
            .current_dir(self.path("nats"))
            .stderr(File::create(self.path("nats.log")).unwrap());
        self.nats = Some(nats.spawn().unwrap());
    }

    pub fn stop_nats(&mut self) {
        if let Some(mut nats) = self.nats.take() {
            let _ = nats.kill();
            let _ = nats.wait();
        }
    }

    pub fn nats(&self) -> Pid {
        Pid::from_child(self.nats.as_ref().unwrap())
    }

    /// Starts one more replica of `issuer` or `listener-resolver`, and waits until it is ready.
    pub async fn start(&self, binary: &str, flags: &[&str]) -> Process {
        let output = File::options()
            .create(true)
            .append(true)
            .open(self.path("records"));
        let mut command = Command::new(binary);
        command
            .args(flags)
            .env("KUBECONFIG", self.path(&format!("{binary}.kubeconfig")))
            .env("KEYRAIL_BUS_URL", self.bus_url())
            .env("KEYRAIL_BUS_CREDENTIALS", self.path(binary))
            .env("KEYRAIL_CLUSTER_DOMAIN", "cluster.local")
            .env(LOG_LEVEL, "debug")
            .stdout(output.unwrap());
        let process = Process::start(command, &self.path(&(unique(binary) + ".log")));
        process.until_ready().await;
        process
    }

    /// A node on this bus, whose csi-node is not started yet.
    pub async fn node(&self) -> FakeNode {
        let mut node = FakeNode::without_driver(&self.cluster).await;
        node.bus_url = self.bus_url();
        node
    }

    /// A connection to this bus with the credentials of that node's csi-node.
    pub async fn bus(&self, node: &FakeNode) -> Bus {
        let credentials = node.root.path().join("bus");
        crate::bus::connect_to(&self.bus_url(), Identity::CsiNode, &credentials).await
    }

    /// The audit records of all its issuers, ended ones included.
    pub fn records(&self) -> Vec<Value> {
        let lines = fs::read_to_string(self.path("records")).unwrap();
        let parse = |line| serde_json::from_str(line).ok();
        lines.lines().filter_map(parse).collect()
    }
}

impl Drop for OwnServers {
    fn drop(&mut self) {
        self.stop_nats();
        if std::thread::panicking() {
            let log = fs::read_to_string(self.path("nats.log")).unwrap_or_default();
            eprintln!("The log of the test's NATS:\n{log}");
            return;
        }
        for entry in fs::read_dir(&self.directory).unwrap() {
            let path = entry.unwrap().path();
            if path.extension().is_some_and(|it| it == "log") || path.ends_with("records") {
                let leak = leak_in(&File::open(&path).unwrap(), &[]);
                assert_eq!(leak, None, "in {}", path.display());
            }
        }
    }
}
