//! The long runs on the dev cluster: benchmarks, chaos, and upgrades from an earlier commit.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};

use crate::cluster::Cluster;
use crate::cluster::node::Node;
use crate::command::Run;
use crate::files;
use crate::workspace::{Profile, Workspace};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Bench {
    Mounts,
    Gate,
    Scale,
}

pub fn bench(workspace: &Workspace, of: Bench, args: &[OsString]) -> Result<()> {
    let program = match of {
        Bench::Mounts => "bench-mounts",
        Bench::Gate => "bench-gate",
        Bench::Scale => "bench-scale",
    };
    on_cluster(workspace, Profile::Release, |cluster| {
        cluster
            .command(Node::Node1, &workspace.root, program)?
            .args(args)
            .run()
    })
}

pub fn chaos(workspace: &Workspace, seed: u64, faults: u32) -> Result<()> {
    let settings = [
        ("KEYRAIL_CHAOS_SEED", seed.to_string()),
        ("KEYRAIL_CHAOS_FAULTS", faults.to_string()),
    ];
    on_cluster(workspace, Profile::Debug, |cluster| {
        outage_test(workspace, cluster, "chaos::")?
            .envs(settings)
            .run()
    })
}

pub fn upgrade(workspace: &Workspace, commit: &str) -> Result<()> {
    let scratch = workspace.scratch("earlier");
    let earlier = Workspace {
        root: scratch.join("source"),
        target: scratch.join("target"),
    };
    files::remove_dir(&earlier.root)?;
    files::create_dir(&earlier.root)?;
    let archive = scratch.join("source.tar");
    Command::new("git")
        .current_dir(&workspace.root)
        .args(["archive", "--output"])
        .arg(&archive)
        .arg("--end-of-options")
        .arg(commit)
        .run()?;
    // Touched, because Cargo would take files from before its last build for unchanged.
    Command::new("tar")
        .args(["--touch", "-xf"])
        .arg(archive)
        .arg("-C")
        .arg(&earlier.root)
        .run()?;
    let ours = workspace.servers();
    let names: Vec<_> = earlier
        .servers()
        .into_iter()
        .filter(|name| ours.contains(name))
        .collect();
    let binaries = earlier.build_only(Profile::Debug, &names)?;
    on_cluster(workspace, Profile::Debug, |cluster| {
        cluster.load_servers(&binaries, &names, "earlier")?;
        outage_test(workspace, cluster, "rollout::")?
            .env("KEYRAIL_E2E_EARLIER", names.join(","))
            .run()
    })
}

/// A cluster that this starts is stopped at the end, and one that was running stays.
fn on_cluster(
    workspace: &Workspace,
    profile: Profile,
    work: impl FnOnce(&Cluster) -> Result<()>,
) -> Result<()> {
    let cluster = Cluster::of(workspace)?;
    let was_running = cluster.is_running();
    let outcome = cluster.up(profile).and_then(|()| work(&cluster));
    outcome.and(if was_running { Ok(()) } else { cluster.down() })
}

fn outage_test(workspace: &Workspace, cluster: &Cluster, filter: &str) -> Result<Command> {
    let dir = workspace.root.join("e2e");
    let binary = workspace
        .integration_tests(&dir)?
        .into_iter()
        .find(|binary| binary.name == "outage")
        .context("there is no test `outage`")?;
    let mut command = cluster.command(Node::Node1, &dir, binary.path)?;
    command.args(["--ignored", "--nocapture", filter]);
    Ok(command)
}
