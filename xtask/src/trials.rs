//! The long runs on the dev cluster: benchmarks, chaos, and upgrades from an earlier commit.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};

use crate::cluster::Cluster;
use crate::cluster::node::Node;
use crate::command::Run;
use crate::files;
use crate::tools::{Tools, catalog};
use crate::workspace::{Profile, Workspace};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Bench {
    Mounts,
    Gate,
    Peers,
    Plugin,
    Requests,
    Scale,
    Soak,
    Spiffe,
    Syncs,
    Tenants,
    Trust,
    Vault,
}

pub fn bench(workspace: &Workspace, of: Bench, args: &[OsString]) -> Result<()> {
    let words: &[&str] = match of {
        Bench::Mounts => &["mounts"],
        Bench::Gate => &["gate"],
        Bench::Peers => &["peers"],
        Bench::Plugin => &["plugin"],
        Bench::Requests => &["requests"],
        Bench::Scale => &["scale"],
        Bench::Soak => &["soak"],
        Bench::Spiffe => &["spiffe"],
        Bench::Syncs => &["syncs"],
        Bench::Tenants => &["tenants"],
        Bench::Trust => &["trust"],
        Bench::Vault => &["mounts", "--vault"],
    };
    if matches!(of, Bench::Soak | Bench::Vault) {
        Tools::of(workspace).provide(&[catalog::VAULT])?;
    }
    on_cluster(workspace, Profile::Release, |cluster| {
        cluster
            .command(Node::Node1, &workspace.root, "bench")?
            .args(words)
            .args(args)
            .run()
    })
}

pub fn chaos(workspace: &Workspace, seed: u64, faults: u32) -> Result<()> {
    Tools::of(workspace).provide(&[catalog::VAULT])?;
    let settings = [
        ("KEYRAIL_CHAOS_SEED", seed.to_string()),
        ("KEYRAIL_CHAOS_FAULTS", faults.to_string()),
        ("KEYRAIL_CHAOS_PERCENT", "100".to_owned()),
    ];
    on_cluster(workspace, Profile::Release, |cluster| {
        test_command(workspace, cluster, "outage", "chaos::")?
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
        ["first", "last"].into_iter().try_for_each(|place| {
            eprintln!("Upgrading with the issuer {place}");
            test_command(workspace, cluster, "outage", "rollout::")?
                .arg("--test-threads=1")
                .env("KEYRAIL_E2E_EARLIER", names.join(","))
                .env("KEYRAIL_E2E_ISSUER", place)
                .run()
        })
    })
}

/// A cluster that this starts is stopped at the end, and one that was running stays.
pub fn on_cluster(
    workspace: &Workspace,
    profile: Profile,
    work: impl FnOnce(&Cluster) -> Result<()>,
) -> Result<()> {
    let cluster = Cluster::of(workspace)?;
    let was_running = cluster.is_running();
    let outcome = cluster.up(profile).and_then(|()| work(&cluster));
    outcome.and(if was_running { Ok(()) } else { cluster.down() })
}

pub fn test_command(
    workspace: &Workspace,
    cluster: &Cluster,
    name: &str,
    filter: &str,
) -> Result<Command> {
    let dir = workspace.root.join("e2e");
    let binary = workspace
        .integration_tests(&dir)?
        .into_iter()
        .find(|binary| binary.name == name)
        .with_context(|| format!("there is no test `{name}`"))?;
    let mut command = cluster.command(Node::Node1, &dir, binary.path)?;
    command.args(["--ignored", "--nocapture", filter]);
    Ok(command)
}
