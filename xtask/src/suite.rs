//! `cargo xtask test`: the unit tests, then the end-to-end tests on the best that can run here.

mod nextest;

use std::ffi::OsString;
use std::thread;

use anyhow::Result;

use self::nextest::Nextest;
use crate::cluster::Cluster;
use crate::cluster::node::Node;
use crate::phases::Phases;
use crate::processes::Processes;
use crate::tools::{Tools, catalog};
use crate::workspace::{Profile, Workspace};

const END_TO_END: &str = "end-to-end tests";

/// `args` are nextest's. With any, only end-to-end tests run.
pub fn run(workspace: &Workspace, args: &[OsString]) -> Result<()> {
    let cluster = Cluster::of(workspace)?;
    let possible = cluster.check_possible();
    Phases::report(|phases| {
        let suite = Suite {
            workspace,
            phases,
            args,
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
            self.phases.run(END_TO_END, || {
                Nextest::prepare(self.workspace)?.run("cluster", self.args, |dir, program| {
                    cluster.command(Node::Node1, dir, program)
                })
            });
        }
        if !was_running {
            self.phases.run("cluster stop", || cluster.down());
        }
    }

    fn run_on_processes(&self) {
        self.run_unit_tests();
        self.phases.run(END_TO_END, || {
            let nextest = Nextest::prepare(self.workspace)?;
            let processes = Processes::start(self.workspace)?;
            nextest.run("processes", self.args, |dir, program| {
                processes.command(dir, program)
            })
        });
    }

    fn run_unit_tests(&self) {
        if self.args.is_empty() {
            run_unit_tests(self.workspace, self.phases);
        }
    }
}

/// Does two things at once. One mostly waits, and the other keeps the cores busy.
fn beside<A: Send, B>(waiting: impl FnOnce() -> A + Send, busy: impl FnOnce() -> B) -> (A, B) {
    thread::scope(|scope| {
        let (waiting, busy) = (scope.spawn(waiting), busy());
        let waited = waiting.join();
        (
            waited.unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            busy,
        )
    })
}
