//! The dev cluster, seen from outside: starting it, entering it and ending it.
//!
//! Everything in it descends from one process, the first of a new PID namespace (see [`init`]).
//! When that ends, the kernel ends the rest and drops their mounts, links and firewall rules.
//! Only the containers' cgroups need removing.

mod cgroups;
mod images;
pub mod init;
mod mounts;
mod network;
pub mod node;
mod node_daemons;
mod process_id;
mod supervisor;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use self::node::Node;
use self::process_id::ProcessId;
use crate::command::Run;
use crate::daemon::Daemon;
use crate::kubectl::{Kubectl, is_ready};
use crate::state::State;
use crate::tools::{Tools, catalog};
use crate::workspace::{Profile, Workspace};
use crate::{deploy, files, image, wait};

/// Files in the state directory: the first process's identity, a mark that start-up completed,
/// and the directory of the binaries that were last deployed.
const INIT_ID: &str = "init.json";
const STARTED: &str = "started";
const BINARIES: &str = "binaries";
/// Marks a cluster that is not set up for the dev overlay.
const EMPTY: &str = "empty";

const NEW_NAMESPACES: [&str; 6] = [
    "--net",
    "--mount",
    "--uts",
    "--pid",
    "--fork",
    "--kill-child",
];

pub struct Cluster<'a> {
    workspace: &'a Workspace,
    state: State,
}

impl<'a> Cluster<'a> {
    pub fn of(workspace: &'a Workspace) -> Result<Self> {
        // From inside, the cluster's first process has another id and would be taken for dead.
        ensure!(
            env::var_os("KEYRAIL_E2E_MODE").is_none_or(|mode| mode != "cluster"),
            "this shell is inside the dev cluster; leave `cargo xtask exec` first"
        );
        let state = State {
            dir: workspace.scratch("cluster"),
            tools: Tools::of(workspace),
        };
        Ok(Self { workspace, state })
    }

    /// Fails, with the reason, where this user cannot run nodes.
    pub fn check_possible(&self) -> Result<()> {
        ensure!(
            rustix::process::geteuid().is_root(),
            "the kubelet and containerd need root"
        );
        self.state.tools.provide(&[catalog::NAMESPACES])?;
        let mut unshare = self.state.tools.command("unshare");
        unshare
            .args(NEW_NAMESPACES)
            .args(["--mount-proc", "true"])
            .read()
            .context("cannot make namespaces")?;
        cgroups::check_writable()
    }

    pub fn is_running(&self) -> bool {
        self.init().is_ok() && self.state.path(STARTED).exists()
    }

    /// Starts the cluster if need be, and deploys the working tree to it.
    pub fn up(&self, profile: Profile) -> Result<()> {
        self.check_possible()
            .context("cannot run the dev cluster here (`demo` and `test` work without it)")?;
        let tools = &self.state.tools;
        tools.provide(&[catalog::CONTROL_PLANE, catalog::NODES, catalog::IMAGES])?;
        let binaries = self.workspace.build(profile)?;

        let _lock = files::lock(&self.state.dir)?;
        if !self.is_running() || self.state.path(EMPTY).exists() {
            self.stop()?;
            files::reset_private_dir(&self.state.dir)?;
            self.start()?;
        }
        self.state.write(BINARIES, binaries.display())?;

        let nats = image::nats(tools, "localhost/nats:dev")?;
        let mut workloads = vec![("nats".to_owned(), nats)];
        for name in self.workspace.servers() {
            let reference = format!("localhost/keyrail/{name}:dev");
            let image = image::server(tools, &binaries.join(&name), &name, &reference)?;
            workloads.push((name, image));
        }
        let mut utilities = image::utilities(tools)?;
        for name in ["test-provider", "test-webhook"] {
            let reference = format!("localhost/{name}:dev");
            utilities.push(image::server(
                tools,
                &binaries.join(name),
                name,
                &reference,
            )?);
        }
        let all: Vec<_> = workloads
            .iter()
            .map(|(_, image)| image)
            .chain(&utilities)
            .collect();
        images::load(self, &all)?;

        let kubectl = self.kubectl()?;
        self.await_nodes(&kubectl)?;
        deploy::apply(self.workspace, &self.state, &kubectl, &workloads)?;
        deploy::await_rollout(&kubectl, deploy::NAMESPACE)?;
        deploy::apply_classes(self.workspace, &kubectl)?;
        images::prune(self)
    }

    /// Replaces the cluster with one that has nothing of Keyrail, not even its images.
    pub fn start_empty(&self) -> Result<()> {
        let tools = &self.state.tools;
        tools.provide(&[catalog::CONTROL_PLANE, catalog::NODES])?;
        let _lock = files::lock(&self.state.dir)?;
        self.stop()?;
        files::reset_private_dir(&self.state.dir)?;
        self.state.write(EMPTY, "")?;
        self.state.write(BINARIES, tools.bin_dir().display())?;
        self.start()?;
        images::load(self, &Vec::from_iter(&image::utilities(tools)?))?;
        self.await_nodes(&self.kubectl()?)
    }

    /// Loads images of other builds of the servers, under `tag`.
    pub fn load_servers(&self, binaries: &Path, names: &[String], tag: &str) -> Result<()> {
        let image = |name: &String| {
            image::server(
                &self.state.tools,
                &binaries.join(name),
                name,
                &format!("localhost/keyrail/{name}:{tag}"),
            )
        };
        images::load(
            self,
            &names
                .iter()
                .map(image)
                .collect::<Result<Vec<_>>>()?
                .iter()
                .collect::<Vec<_>>(),
        )
    }

    pub fn load_recipes_image(&self) -> Result<()> {
        images::load(self, &[&image::servers(&self.state.tools)?])
    }

    pub fn load_database_image(&self) -> Result<()> {
        images::load(self, &[&image::database(&self.state.tools)?])
    }

    /// Ends the cluster. Its logs stay until the next start.
    pub fn down(&self) -> Result<()> {
        let _lock = files::lock(&self.state.dir)?;
        self.stop()
    }

    /// A command that runs `program` on `node`, in `dir`, equipped as an administrator.
    pub fn command(&self, node: Node, dir: &Path, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = self.state.tools.command("nsenter");
        command.args(self.namespaces_of(node, &["pid", "net", "uts", "mnt"])?);
        // nsenter's own --wd would leave the directory in the outer mount namespace.
        command.args(["env", "--chdir"]).arg(dir).arg(program);
        let binaries = PathBuf::from(files::read_text(self.state.path(BINARIES))?);
        self.state.equip(&mut command, &binaries, "cluster")?;
        Ok(command)
    }

    /// Makes `daemon` run in a node's network, and names it for the node.
    pub fn on_network_of(&self, node: Node, mut daemon: Daemon) -> Result<Daemon> {
        daemon.name = format!("{}-{}", daemon.name, node.name());
        let network = self.namespaces_of(node, &["net"])?;
        let options = Vec::from_iter(network.iter().filter_map(|option| option.to_str()));
        Ok(daemon.through(self.state.tools.path("nsenter"), &options))
    }

    pub fn kubectl(&self) -> Result<Kubectl> {
        let network = format!("--net=/proc/{}/ns/net", self.init()?.pid);
        Ok(Kubectl::new(
            &self.state,
            vec![self.state.tools.path("nsenter").into(), network.into()],
        ))
    }

    fn init(&self) -> Result<ProcessId> {
        let stopped = "the dev cluster is not running; start it with `cargo xtask up`";
        ProcessId::load(&self.state.path(INIT_ID))
            .filter(ProcessId::is_alive)
            .context(stopped)
    }

    /// nsenter's options for some of a node's namespaces.
    fn namespaces_of(&self, node: Node, kinds: &[&str]) -> Result<Vec<OsString>> {
        // The holder's pid is the cluster's, so it is looked up in the cluster's /proc.
        let init = self.init()?.pid;
        let holder = files::read_text(self.state.pid_file(node.name()))?;
        let option = |kind: &&str| {
            let flag = if *kind == "mnt" { "mount" } else { kind };
            format!("--{flag}=/proc/{init}/root/proc/{holder}/ns/{kind}").into()
        };
        Ok(kinds.iter().map(option).collect())
    }

    fn start(&self) -> Result<()> {
        eprintln!("Starting the dev cluster in {}", self.state.dir.display());
        let State { dir, tools } = &self.state;
        // A copy, because building the workspace replaces the original.
        let xtask = self.state.path("xtask");
        fs::copy("/proc/self/exe", &xtask).context("cannot copy xtask")?;
        let mut launcher = Daemon::new("init", xtask)
            .args([
                "cluster-init".as_ref(),
                dir.as_os_str(),
                tools.dir.as_os_str(),
            ])
            .through(tools.path("unshare"), &NEW_NAMESPACES)
            .through(tools.path("setsid"), &[])
            .spawn(&self.state)?;
        // The other pid files are for use inside the cluster, where this pid would be
        // another's.
        fs::remove_file(self.state.pid_file("init"))?;

        let started = wait::until("the cluster to start", || {
            let started = self.state.path(STARTED).exists();
            ensure!(
                started || launcher.try_wait()?.is_some(),
                self.state.log_tail("kube-apiserver")
            );
            Ok(started)
        })?;
        if !started {
            self.stop()?;
            bail!("the cluster did not start; {}", self.state.log_tail("init"));
        }
        Ok(())
    }

    fn await_nodes(&self, kubectl: &Kubectl) -> Result<()> {
        for node in Node::ALL {
            wait::until(&format!("{} to be ready", node.name()), || {
                let object = kubectl.get(&["node", node.name()]);
                ensure!(
                    object.is_ok_and(|object| is_ready(&object)),
                    self.state.log_tail(&format!("kubelet-{}", node.name()))
                );
                Ok(())
            })?;
        }
        Ok(())
    }

    fn stop(&self) -> Result<()> {
        if let Ok(init) = self.init() {
            init.kill()?;
            eprintln!("Stopped the dev cluster");
        }
        cgroups::remove(&self.state)
    }
}
