//! `cargo xtask test`: the unit tests, then the end-to-end tests on the best that can run here.

mod nextest;

use std::ffi::OsString;
use std::panic::resume_unwind;
use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::Result;

use self::nextest::Nextest;
use crate::cluster::Cluster;
use crate::cluster::node::Node;
use crate::phases::Phases;
use crate::processes::Processes;
use crate::tools::{Tools, catalog};
use crate::workspace::{Profile, Workspace};

/// `args` are nextest's. With any, only end-to-end tests run. `meanwhile` runs beside them.
pub fn run(workspace: &Workspace, args: &[OsString], meanwhile: fn(&Phases)) -> Result<()> {
    let cluster = Cluster::of(workspace)?;
    let possible = cluster.check_possible();
    Phases::report(|phases| {
        let suite = Suite {
            workspace,
            phases,
            args,
            meanwhile,
        };
        let (fetched, built) = beside(
            || phases.run("tools", || fetch_tools(workspace, possible.is_ok())),
            || phases.run("build, beside that", || workspace.build_all()),
        );
        if fetched.and(built).is_none() {
            return;
        }
        match &possible {
            Ok(()) => suite.run_on_cluster(&cluster),
            Err(reason) => {
                suite.run_on_processes();
                eprintln!(
                    "\nLeft out: all but the `socket` and `manifests` tests. The others run real Pods and mounts.\n\
                     They need the dev cluster, and it cannot run here: {reason:#}."
                );
            }
        }
    })
}

/// Runs every test that needs no cluster.
pub fn run_unit_tests(workspace: &Workspace, phases: &Phases) {
    phases.run("unit tests and simulation", || workspace.run_unit_tests());
}

fn fetch_tools(workspace: &Workspace, for_cluster: bool) -> Result<()> {
    let tools = Tools::of(workspace);
    let mut groups = vec![catalog::NEXTEST, catalog::JUDGES, catalog::CONTROL_PLANE];
    if !for_cluster {
        return tools.provide(&groups);
    }
    groups.extend([
        catalog::NODES,
        catalog::IMAGES,
        catalog::SERVERS,
        catalog::KERBEROS_CLIENTS,
        catalog::KERBEROS_SERVERS,
        catalog::VAULT,
    ]);
    tools.provide(&groups)?;
    tools.provide_python_libraries()
}

struct Suite<'a> {
    workspace: &'a Workspace,
    phases: &'a Phases,
    args: &'a [OsString],
    meanwhile: fn(&Phases),
}

impl Suite<'_> {
    fn run_on_cluster(&self, cluster: &Cluster) {
        let was_running = cluster.is_running();
        let start = || {
            cluster.up(Profile::Debug)?;
            cluster.load_recipes_image()
        };
        let (up, ()) = beside(
            || {
                self.phases
                    .run("cluster start, beside the unit tests", start)
            },
            || self.run_unit_tests(),
        );
        if up.is_some() {
            self.run_end_to_end("cluster", |dir, program| {
                cluster.command(Node::Node1, dir, program)
            });
        }
        if !was_running {
            self.phases.run("cluster stop", || cluster.down());
        }
    }

    fn run_on_processes(&self) {
        self.run_unit_tests();
        let start = || Processes::start(self.workspace);
        if let Some(processes) = self.phases.run("process start", start) {
            self.run_end_to_end("processes", |dir, program| processes.command(dir, program));
        }
    }

    fn run_end_to_end(&self, profile: &str, command: impl FnOnce(&Path, &Path) -> Result<Command>) {
        // First, because it needs Cargo's lock, which `meanwhile` may hold for minutes.
        let list = || Nextest::prepare(self.workspace);
        let Some(nextest) = self.phases.run("list of tests", list) else {
            return;
        };
        let meanwhile = || (self.meanwhile)(self.phases);
        let tests = || nextest.run(profile, self.args, command);
        beside(meanwhile, || self.phases.run("end-to-end tests", tests));
    }

    fn run_unit_tests(&self) {
        if self.args.is_empty() {
            run_unit_tests(self.workspace, self.phases);
        }
    }
}

/// Does two things at once, the first on a thread of its own.
fn beside<A: Send, B>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B) -> (A, B) {
    thread::scope(|scope| {
        let (first, second) = (scope.spawn(first), second());
        let first = first.join().unwrap_or_else(|panic| resume_unwind(panic));
        (first, second)
    })
}
