//! Keyrail without nodes, for users who cannot run the dev cluster: a real API server, NATS and
//! our servers as plain processes on loopback.

pub mod group;
pub mod loopback;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use self::group::Group;
pub use self::group::run_tethered;
use crate::control_plane::{ControlPlane, Credentials};
use crate::daemon::Daemon;
use crate::deploy::{self, NAMESPACE};
use crate::files;
use crate::state::State;
use crate::tools::{Tools, catalog};
use crate::workspace::{Profile, Workspace};

struct Server {
    name: &'static str,
    is_on_bus: bool,
}

/// csi-node is missing because a test starts its own, one for each node that it makes up.
const SERVERS: [Server; 3] = [
    Server {
        name: "issuer",
        is_on_bus: true,
    },
    Server {
        name: "listener-resolver",
        is_on_bus: true,
    },
    Server {
        name: "provisioner",
        is_on_bus: true,
    },
];

/// The running processes. Dropping this ends them.
pub struct Processes {
    group: Group,
    state: State,
    binaries: PathBuf,
    bus_port: u16,
    _lock: File,
}

impl Processes {
    pub fn start(workspace: &Workspace) -> Result<Self> {
        let state = State {
            dir: workspace.scratch("processes"),
            tools: Tools::of(workspace),
        };
        state.tools.provide(&[catalog::CONTROL_PLANE])?;
        let binaries = workspace.build(Profile::Debug)?;
        let _lock = files::lock(&state.dir)?;
        eprintln!(
            "Starting an API server, NATS and Keyrail in {}",
            state.dir.display()
        );
        files::reset_private_dir(&state.dir)?;

        let [api_port, etcd_client_port, etcd_peer_port, bus_port] = loopback::free_ports()?;
        let control_plane = ControlPlane {
            state: &state,
            api: SocketAddrV4::new(Ipv4Addr::LOCALHOST, api_port),
            etcd_client_port,
            etcd_peer_port,
            etcd_data: state.text("etcd"),
            asks_node_authorizer: false,
        };
        let group = Group::new(&state);
        let mut processes = Self {
            group,
            state: state.clone(),
            binaries,
            bus_port,
            _lock,
        };
        processes.start_control_plane(&control_plane)?;
        // For its CRDs, roles and policies. With no scheduler, its Pods never run.
        deploy::apply(workspace, &state, &state.kubectl(), &[])?;
        processes.start_keyrail(&control_plane.credentials())?;
        Ok(processes)
    }

    /// A command that runs `program` in `dir`, equipped as an administrator.
    pub fn command(&self, dir: &Path, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = Command::new(program);
        command
            .current_dir(dir)
            .env("KEYRAIL_E2E_BUS_URL", self.bus_url());
        self.state
            .equip(&mut command, &self.binaries, "processes")?;
        Ok(command)
    }

    pub fn binary(&self, name: &str) -> PathBuf {
        self.binaries.join(name)
    }

    fn bus_url(&self) -> String {
        format!("tls://localhost:{}", self.bus_port)
    }

    fn start_control_plane(&mut self, control_plane: &ControlPlane) -> Result<()> {
        self.group.start(control_plane.etcd())?;
        control_plane.create_credentials()?;
        self.group.start(control_plane.api_server()?)?;
        self.group.wait_for("kube-apiserver", "to be ready", || {
            self.state.kubectl().check_ready()
        })?;
        self.group.start(control_plane.controller_manager())
    }

    fn start_keyrail(&mut self, credentials: &Credentials) -> Result<()> {
        let admin_ports: [u16; SERVERS.len()] = loopback::free_ports()?;
        for (server, port) in SERVERS.iter().zip(admin_ports) {
            self.start_server(server, port, credentials)?;
        }

        // The issuer mints the bus identities, its own included, so they can only come now.
        let nats_dir = self.deliver_bus_secret("nats")?;
        let nats = [
            "-c",
            "nats.conf",
            "-a",
            "127.0.0.1",
            "-p",
            &self.bus_port.to_string(),
        ];
        self.group.start(
            Daemon::tool(&self.state, "nats-server")
                .args(nats)
                .in_dir(nats_dir),
        )?;
        for server in SERVERS.iter().filter(|server| server.is_on_bus) {
            self.deliver_bus_secret(server.name)?;
        }

        for (server, port) in SERVERS.iter().zip(admin_ports) {
            self.group
                .wait_for(server.name, "to be ready", || loopback::check_ready(port))?;
        }
        Ok(())
    }

    /// Starts a server under its own ServiceAccount, so that its RBAC is put to the test.
    fn start_server(
        &mut self,
        server: &Server,
        admin_port: u16,
        credentials: &Credentials,
    ) -> Result<()> {
        let name = server.name;
        let token = self.state.kubectl().read(&[
            "create",
            "token",
            name,
            "-n",
            NAMESPACE,
            "--duration=24h",
        ])?;
        credentials.write_kubeconfig(name, NAMESPACE, &json!({ "token": token.trim() }))?;
        let mut daemon = Daemon::new(name, self.binary(name))
            .env("KUBECONFIG", self.state.kubeconfig(name))
            .args(["--admin-address", &format!("127.0.0.1:{admin_port}")]);
        if server.is_on_bus {
            let dir = self.bus_dir(name);
            files::create_dir(&dir)?;
            daemon = daemon
                .args(["--bus-url", &self.bus_url(), "--bus-credentials"])
                .args([dir]);
        }
        self.group.start(daemon)
    }

    fn bus_dir(&self, identity: &str) -> PathBuf {
        self.state.path(&format!("bus/{identity}"))
    }

    /// Does what the kubelet would: turns the identity's Secret into files, all in one step.
    fn deliver_bus_secret(&mut self, identity: &str) -> Result<PathBuf> {
        let name = format!("bus-{identity}");
        let data = self
            .group
            .wait_for("issuer", &format!("to fill the Secret {name}"), || {
                let secret = self
                    .state
                    .kubectl()
                    .get(&["secret", &name, "-n", NAMESPACE])?;
                secret["data"].as_object().cloned().context("it is empty")
            })?;
        let dir = self.bus_dir(identity);
        let staging = dir.with_added_extension("partial");
        for (key, value) in data {
            let content = BASE64_STANDARD.decode(value.as_str().unwrap_or_default())?;
            files::write(&staging.join(key), content)?;
        }
        fs::rename(&staging, &dir).with_context(|| format!("cannot fill {}", dir.display()))?;
        Ok(dir)
    }
}
