//! `cargo xtask test`: the unit tests, then the end-to-end tests on the best that can run here.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, anyhow, ensure};

use crate::cluster::Cluster;
use crate::cluster::node::Node;
use crate::processes::Processes;
use crate::tools::{Tools, catalog};
use crate::workspace::{Profile, TestBinary, Workspace};

/// An integration test binary of the e2e crate.
struct Stage {
    name: &'static str,
    threads: u8,
}

impl Stage {
    fn judge(&self, status: ExitStatus) -> Result<()> {
        ensure!(
            status.success(),
            "the `{}` tests failed ({status})",
            self.name
        );
        Ok(())
    }
}

/// It only renders, and needs no cluster.
const MANIFESTS: Stage = Stage {
    name: "manifests",
    threads: 2,
};
const SOCKET: Stage = Stage {
    name: "socket",
    threads: 4,
};
const KUBELET: Stage = Stage {
    name: "kubelet",
    threads: 4,
};
const GATE: Stage = Stage {
    name: "gate",
    threads: 4,
};
/// Mostly idle: one of them waits for the kubelet to give up on a mount.
const BACKENDS: Stage = Stage {
    name: "backends",
    threads: 4,
};
/// Mostly idle: they wait for intermediates and roots to take their turns.
const VAULT: Stage = Stage {
    name: "vault",
    threads: 3,
};
const STORE: Stage = Stage {
    name: "store",
    threads: 4,
};
/// Alone: it rolls csi-node, and on busy cores that outlasts the short certificates of any test.
const LONGEVITY: Stage = Stage {
    name: "longevity",
    threads: 1,
};
/// Mostly idle: they wait for certificates to run out.
const PROGRAMS: Stage = Stage {
    name: "programs",
    threads: 4,
};
/// Mostly idle: they wait for the kubelet to try a mount again, and for a CA to be replaced.
const TRUST: Stage = Stage {
    name: "trust",
    threads: 3,
};
/// Alone: their SVIDs last seconds, and one restarts node2's workload-api.
const SPIFFE: Stage = Stage {
    name: "spiffe",
    threads: 4,
};
const CONTROL: Stage = Stage {
    name: "control",
    threads: 1,
};
/// Last and one at a time, because these stop and freeze what the others need.
const OUTAGE: Stage = Stage {
    name: "outage",
    threads: 1,
};

pub fn run(workspace: &Workspace, filters: &[OsString]) -> Result<()> {
    let cluster = Cluster::of(workspace)?;
    Tools::of(workspace).provide(&[catalog::JUDGES])?;
    let dir = workspace.root.join("e2e");
    let binaries = workspace.integration_tests(&dir)?;
    let mut suite = Suite {
        dir,
        binaries,
        filters,
        failed: Vec::new(),
    };
    suite.record("unit", workspace.run_unit_tests());

    match cluster.check_possible() {
        Ok(()) => {
            Tools::of(workspace).provide(&[catalog::KERBEROS_SERVERS, catalog::VAULT])?;
            Tools::of(workspace).provide_python_libraries()?;
            suite.run_on_cluster(&cluster)?;
        }
        Err(reason) => {
            suite.run_on_processes(workspace)?;
            eprintln!(
                "\nLeft out: all but the `socket` and `manifests` tests. The others run real Pods and mounts.\n\
                 They need the dev cluster, and it cannot run here: {reason:#}."
            );
        }
    }
    ensure!(
        suite.failed.is_empty(),
        "these tests failed: {}",
        suite.failed.join(", ")
    );
    Ok(())
}

struct Suite<'a> {
    dir: PathBuf,
    binaries: Vec<TestBinary>,
    filters: &'a [OsString],
    failed: Vec<&'static str>,
}

impl Suite<'_> {
    fn run_on_cluster(&mut self, cluster: &Cluster) -> Result<()> {
        let was_running = cluster.is_running();
        let up = cluster
            .up(Profile::Debug)
            .and_then(|()| cluster.load_recipes_image());
        if up.is_ok() {
            let command = |dir: &Path, binary: &Path| cluster.command(Node::Node1, dir, binary);
            self.run_beside(&[BACKENDS, VAULT], &[SOCKET, KUBELET, GATE, STORE], command);
            self.run_beside(&[PROGRAMS, TRUST], &[CONTROL, MANIFESTS], command);
            self.run_stage(&SPIFFE, command);
            self.run_stage(&LONGEVITY, command);
            self.run_stage(&OUTAGE, command);
        }
        let down = if was_running { Ok(()) } else { cluster.down() };
        up.and(down)
    }

    fn run_on_processes(&mut self, workspace: &Workspace) -> Result<()> {
        let processes = Processes::start(workspace)?;
        for stage in [SOCKET, MANIFESTS] {
            self.run_stage(&stage, |dir, binary| processes.command(dir, binary));
        }
        Ok(())
    }

    /// Runs `stages` one by one, and meanwhile `idle`, which mostly wait. Their output comes last.
    fn run_beside(
        &mut self,
        idle: &[Stage],
        stages: &[Stage],
        command: impl Fn(&Path, &Path) -> Result<Command> + Copy,
    ) {
        let start = |stage| {
            let prepared = self.prepare(stage, command);
            std::thread::spawn(|| anyhow::Ok(prepared?.output()?))
        };
        let running: Vec<_> = idle.iter().map(start).collect();
        stages
            .iter()
            .for_each(|stage| self.run_stage(stage, command));
        for (stage, thread) in idle.iter().zip(running) {
            eprintln!("\nWaiting for the `{}` tests", stage.name);
            let output = thread
                .join()
                .unwrap_or_else(|_| Err(anyhow!("their thread failed")));
            let outcome = output.and_then(|output| {
                eprint!(
                    "{}{}",
                    String::from_utf8_lossy(&output.stdout),
                    String::from_utf8_lossy(&output.stderr)
                );
                stage.judge(output.status)
            });
            self.record(stage.name, outcome);
        }
    }

    fn run_stage(&mut self, stage: &Stage, command: impl Fn(&Path, &Path) -> Result<Command>) {
        eprintln!("\nRunning the `{}` tests", stage.name);
        let outcome = self
            .prepare(stage, command)
            .and_then(|mut command| stage.judge(command.status()?));
        self.record(stage.name, outcome);
    }

    fn prepare(
        &self,
        stage: &Stage,
        command: impl Fn(&Path, &Path) -> Result<Command>,
    ) -> Result<Command> {
        let binary = self
            .binaries
            .iter()
            .find(|binary| binary.name == stage.name);
        let mut command = command(
            &self.dir,
            &binary
                .with_context(|| format!("the e2e crate has no test `{}`", stage.name))?
                .path,
        )?;
        // As a variable, so that a `--test-threads` among the user's arguments overrides it.
        command
            .env("RUST_TEST_THREADS", stage.threads.to_string())
            .arg("--ignored")
            .args(self.filters);
        Ok(command)
    }

    fn record(&mut self, name: &'static str, outcome: Result<()>) {
        if let Err(error) = outcome {
            eprintln!("error: {error:#}");
            self.failed.push(name);
        }
    }
}
