//! Keyrail's development tasks. `docs/development.md` describes them.

mod architecture;
mod cluster;
mod command;
mod control_plane;
mod daemon;
mod demo;
mod deploy;
mod files;
mod image;
mod interop;
mod kubectl;
mod lint;
mod package;
mod phases;
mod processes;
mod release;
mod release_trial;
mod state;
mod suite;
mod tools;
mod trials;
mod wait;
mod workspace;

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::{Args, Parser};

use crate::cluster::Cluster;
use crate::cluster::node::Node;
use crate::phases::Phases;
use crate::state::State;
use crate::tools::Tools;
use crate::workspace::{Profile, Workspace};

/// Keyrail's development tasks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start the two-node dev cluster and install Keyrail, or redeploy what changed (needs root)
    Up {
        /// Deploy release builds
        #[arg(long)]
        release: bool,
    },
    /// Run a command on a node, with kubectl and Keyrail's binaries on PATH
    Exec {
        /// The node whose namespaces to enter
        #[arg(long, value_enum, default_value_t = Node::Node1)]
        node: Node,
        /// The program to run
        program: OsString,
        /// Its arguments
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Stop the dev cluster
    Down,
    /// Write release images as OCI archives
    Images,
    /// Show two Pods talking mutual TLS with certificates from their volumes
    Demo,
    /// Run the lints, the unit tests and the simulation, with no cluster
    Check,
    /// Run rustfmt, shellcheck, cargo-deny and clippy
    Lint {
        /// Take only the processor time that nothing else wants
        #[arg(long)]
        idle: bool,
    },
    /// Run the unit tests, the simulation and the end-to-end tests
    Test {
        /// Arguments for `cargo nextest run`, such as parts of test names. With any, only
        /// end-to-end tests run
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        filters: Vec<OsString>,
    },
    /// Run every test, and the lints beside them
    Ci,
    /// Write the kubectl plugin as a release archive
    Package,
    /// Write a release to target/dist: images, chart, manifests, plugin, checksums and SBOM
    Release(release::Options),
    /// Push a release to a registry on loopback, and install it in every way (needs root)
    ReleaseTrial(release_trial::Options),
    /// Upgrade from an earlier commit's images, one binary at a time, under churn (needs root)
    Upgrade { commit: String },
    /// Measure release builds on the dev cluster (needs root)
    Bench {
        /// What to measure
        #[arg(long, value_enum, default_value_t = trials::Bench::Mounts)]
        of: trials::Bench,
        /// Arguments for the benchmark, after `--`
        args: Vec<OsString>,
    },
    /// Kill, freeze and cut off every part of release builds, beside a hostile tenant, and check
    /// the promises (needs root)
    Chaos {
        #[arg(long, default_value_t = 1)]
        seed: u64,
        #[arg(long, default_value_t = 200)]
        faults: u32,
    },
    /// Run Keyrail beside real outside programs, given their paths, and say which were not run
    /// (needs root)
    Interop(Box<interop::Programs>),
    /// Check the dependencies against deny.toml, fetching cargo-deny if need be
    Deny,
    /// Run a program that ends when its parent does
    #[command(hide = true)]
    Tethered {
        parent: u32,
        program: OsString,
        args: Vec<OsString>,
    },
    /// Be the dev cluster's first process
    #[command(hide = true)]
    ClusterInit(Dirs),
    /// Hold a node's namespaces open
    #[command(hide = true)]
    ClusterNode {
        #[command(flatten)]
        dirs: Dirs,
        node: Node,
    },
}

/// Passed to the cluster's own processes, which cannot ask Cargo.
#[derive(Args)]
struct Dirs {
    state: PathBuf,
    tools: PathBuf,
}

impl From<Dirs> for State {
    fn from(dirs: Dirs) -> Self {
        Self {
            dir: dirs.state,
            tools: Tools { dir: dirs.tools },
        }
    }
}

fn main() -> ExitCode {
    // Returning the error would bury it under a backtrace wherever RUST_BACKTRACE is set.
    let Err(error) = run(Task::parse()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error}");
    error
        .chain()
        .skip(1)
        .for_each(|cause| eprintln!("cause: {cause}"));
    ExitCode::FAILURE
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Up { release } => {
            let profile = if release {
                Profile::Release
            } else {
                Profile::Debug
            };
            Cluster::of(&Workspace::locate()?)?.up(profile)?;
            eprintln!("Keyrail is up. Try `cargo xtask exec -- kubectl get pods -A`.");
            Ok(())
        }
        Task::Exec {
            node,
            program,
            args,
        } => {
            let dir = env::current_dir()?;
            let mut command = Cluster::of(&Workspace::locate()?)?.command(node, &dir, program)?;
            Err(command.args(args).exec()).context("cannot start nsenter")
        }
        Task::Down => Cluster::of(&Workspace::locate()?)?.down(),
        Task::Images => image::export(&Workspace::locate()?),
        Task::Demo => demo::run(&Workspace::locate()?),
        Task::Check => {
            let workspace = Workspace::locate()?;
            Phases::report(|phases| {
                lint::run(&workspace, phases);
                suite::run_unit_tests(&workspace, phases);
            })
        }
        Task::Lint { idle } => {
            if idle {
                lint::yield_to_others();
            }
            let workspace = Workspace::locate()?;
            Phases::report(|phases| lint::run(&workspace, phases))
        }
        Task::Test { filters } => suite::run(&Workspace::locate()?, &filters, |_| {}),
        Task::Ci => suite::run(&Workspace::locate()?, &[], lint::run_in_background),
        Task::Package => package::write(&Workspace::locate()?),
        Task::Release(options) => {
            let workspace = Workspace::locate()?;
            release::run(&workspace, &options, &workspace.target.join("dist")).map(drop)
        }
        Task::ReleaseTrial(options) => release_trial::run(&Workspace::locate()?, &options),
        Task::Upgrade { commit } => trials::upgrade(&Workspace::locate()?, &commit),
        Task::Bench { of, args } => trials::bench(&Workspace::locate()?, of, &args),
        Task::Chaos { seed, faults } => trials::chaos(&Workspace::locate()?, seed, faults),
        Task::Interop(programs) => interop::run(&Workspace::locate()?, &programs),
        Task::Deny => lint::deny(&Workspace::locate()?),
        Task::Tethered {
            parent,
            program,
            args,
        } => processes::run_tethered(parent, Command::new(program).args(args)),
        Task::ClusterInit(dirs) => cluster::init::run(&dirs.into()),
        Task::ClusterNode { dirs, node } => node.hold(&dirs.into()),
    }
}
