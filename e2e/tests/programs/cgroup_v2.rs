//! Reload signals on a node with cgroup v2 and the systemd driver. The dev cluster's nodes have
//! neither, so the test lays out such a node's cgroups in the kernel's own v2 hierarchy.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::ensure;
use jiff::Timestamp;
use keyrail_e2e::{FakeNode, PodSpec, Sandbox, eventually, uid, unique};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::NamedTempFile;

const BURSTABLE: &str = "kubepods.slice/kubepods-burstable.slice";
const OTHER_UID: &str = "ffffffff-1111-4222-8333-444455556666";
/// A signal ends one `read`, and the test's end ends all.
const LOG_SIGNALS: &str =
    "trap 'echo HUP' HUP; trap 'echo USR1' USR1; echo ready; for _ in 1 2 3 4; do read _; done";

/// The top of one node's cgroups. It is removed when dropped, so its processes must go first.
struct Hierarchy(PathBuf);

impl Hierarchy {
    fn new() -> Self {
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        let mut mounts = mounts.lines().map(|it| Vec::from_iter(it.split(' ')));
        let v2 = mounts.find(|it| it[2] == "cgroup2" && it[1].starts_with("/sys/fs/cgroup"));
        let v2 = v2.expect("this test needs cgroup v2, alone or beside v1");
        Self(Path::new(v2[1]).join(unique("node")))
    }

    /// Creates a cgroup, and returns the start of a command line that runs the rest in it.
    fn enter(&self, cgroup: &str) -> Vec<String> {
        let directory = self.0.join(cgroup);
        fs::create_dir_all(&directory).unwrap();
        let script = "echo $$ >\"$0/cgroup.procs\" && exec \"$@\"";
        let words = ["sh", "-c", script, directory.to_str().unwrap()];
        words.map(str::to_owned).to_vec()
    }
}

impl Drop for Hierarchy {
    fn drop(&mut self) {
        let mut find = Command::new("find");
        let _ = find.arg(&self.0).args(["-type", "d", "-delete"]).status();
    }
}

/// A shell that logs its signals.
struct Shell(Child, NamedTempFile);

impl Shell {
    async fn start(hierarchy: &Hierarchy, cgroup: &str) -> Self {
        let (words, log) = (hierarchy.enter(cgroup), NamedTempFile::new().unwrap());
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).args(["sh", "-c", LOG_SIGNALS]);
        command.stdin(Stdio::piped());
        command.stdout(File::create(&log).unwrap());
        let shell = Self(command.spawn().unwrap(), log);
        shell.until_logged("ready\n").await;
        shell
    }

    async fn until_logged(&self, wanted: &str) {
        eventually(&format!("a shell to log {wanted:?}"), async || {
            let log = fs::read_to_string(&self.1)?;
            ensure!(log == wanted, "it has logged {log:?}");
            Ok(())
        })
        .await;
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn slice_of(pod_uid: &str) -> String {
    let uid = pod_uid.replace('-', "_");
    format!("{BURSTABLE}/kubepods-burstable-pod{uid}.slice")
}

#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn only_main_processes_are_signalled_from_the_hosts_cgroup_namespace() {
    only_main_processes_are_signalled(&[]).await;
}

/// The kernel then shows each path from csi-node's own cgroup, as in `/../../<slice>/<scope>`.
#[tokio::test]
#[ignore = "needs `cargo xtask test`"]
async fn only_main_processes_are_signalled_from_a_private_cgroup_namespace() {
    only_main_processes_are_signalled(&["unshare", "--cgroup"]).await;
}

async fn only_main_processes_are_signalled(namespace: &[&str]) {
    let (sandbox, hierarchy) = (Sandbox::new().await, Hierarchy::new());
    let class = sandbox.copying_class(json!({"key": "0"})).await;
    let [own_id, first_id, second_id] = [(); 3].map(|()| format!("{:064x}", fastrand::u128(..)));
    let mut node = FakeNode::without_driver(&sandbox.cluster).await;
    let elsewhere = slice_of(OTHER_UID);
    node.launcher = hierarchy.enter(&format!("{elsewhere}/cri-containerd-{own_id}.scope"));
    node.launcher
        .extend(namespace.iter().map(|it| it.to_string()));
    node.start_driver_with(&["--reload"]).await;

    let options = [("class", &*class), ("keyrail.dev/reload-signal", "SIGHUP")];
    let mut pod = PodSpec::new("web").on(&node.name).inline("copy", &options);
    let containers = pod.manifest["spec"]["containers"].as_array_mut().unwrap();
    containers.push(containers[0].clone());
    containers[1]["name"] = "second".into();
    let pod = sandbox.create(pod).await;
    node.mount(&pod, "copy").publish().await;

    // Oldest first, so each of the first two would be taken for a main process if it matched.
    let (slice, mut shells) = (slice_of(uid(&pod)), Vec::new());
    for (cgroup, is_main) in [
        (
            format!("{elsewhere}/cri-containerd-{first_id}.scope"),
            false,
        ),
        (format!("{slice}/crio-conmon-{second_id}.scope"), false),
        (format!("{slice}/cri-containerd-{first_id}.scope"), true),
        (format!("{slice}/crio-{second_id}.scope/container"), true),
        (format!("{slice}/cri-containerd-{first_id}.scope"), false),
    ] {
        shells.push((Shell::start(&hierarchy, &cgroup).await, is_main));
    }
    let running = |name: &str, id: String| {
        let state = json!({"running": {"startedAt": Timestamp::now()}});
        json!({"name": name, "containerID": id, "state": state, "ready": true, "restartCount": 0, "image": "", "imageID": ""})
    };
    let statuses = [
        running("main", format!("containerd://{first_id}")),
        running("second", format!("cri-o://{second_id}")),
    ];
    let status = json!({"containerStatuses": statuses});
    sandbox.pods().patch_status("web", status).await;

    sandbox.put_source(&class, json!({"key": "1"})).await;
    let sent = "keyrail_reload_signals_total{outcome=\"sent\"} 2\n";
    node.driver().until_it_says("/metrics", sent).await;
    // A shell logs our own signal after any that came before.
    for (shell, is_main) in &shells {
        kill_process(Pid::from_child(&shell.0), Signal::USR1).unwrap();
        let reload = if *is_main { "HUP\n" } else { "" };
        shell.until_logged(&format!("ready\n{reload}USR1\n")).await;
    }
}
