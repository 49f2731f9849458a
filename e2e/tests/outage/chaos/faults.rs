//! One fault at a time, to a process of the dev cluster. The next does not wait for the last one's
//! recovery.

use std::{fs, process::Command, time::Duration};

use anyhow::Context;
use keyrail_e2e::{
    Cluster, Frozen, SYSTEM, Workload, eventually, is_ready, kinds::POD, name, output, state_file,
};
use kube::api::ListParams;
use rustix::process::{Pid, Signal, kill_process};

/// Long enough to lose a Lease and a connection to the bus.
const LONG: Duration = Duration::from_secs(18);

pub fn daemon(name: &str) -> Pid {
    Pid::from_raw(
        fs::read_to_string(state_file(&format!("pids/{name}.pid")))
            .unwrap()
            .trim()
            .parse()
            .unwrap(),
    )
    .unwrap()
}

/// Returns what it did.
pub async fn inflict(cluster: &Cluster, chance: &mut fastrand::Rng) -> String {
    let (pods, ours) = (
        cluster.within(SYSTEM, POD),
        ListParams::default().labels("app.kubernetes.io/part-of=keyrail"),
    );
    let (kind, pick, brief) = (
        chance.usize(..3),
        chance.usize(..),
        Duration::from_millis(chance.u64(500..2500)),
    );
    let lasts = if kind != 0 && chance.usize(..16) == 0 {
        LONG
    } else {
        brief
    };
    let (target, process, cut) = match chance.usize(..12) {
        0 => (
            "kube-apiserver".to_owned(),
            daemon("kube-apiserver"),
            "INPUT -p tcp --dport 6443",
        ),
        // The test itself runs on node1, and would be cut off with it.
        1 if kind != 2 => ("kubelet-node1".to_owned(), daemon("kubelet-node1"), ""),
        1 | 2 => (
            "kubelet-node2".to_owned(),
            daemon("kubelet-node2"),
            "OUTPUT -p tcp --dport 6443",
        ),
        _ => {
            eventually("a Pod to disturb", async || {
                let mut ready = pods.try_list(&ours).await?;
                ready.retain(|pod| {
                    is_ready(pod)
                        && pod["metadata"]["deletionTimestamp"].is_null()
                        && (kind != 2 || pod["spec"]["hostNetwork"] != true)
                });
                let pod = ready
                    .get(pick % ready.len().max(1))
                    .context("none is ready")?;
                Ok((
                    name(pod).to_owned(),
                    Workload::running_process_of(pod).context("it has no process")?,
                    "INPUT",
                ))
            })
            .await
        }
    };
    let is_pod = !target.starts_with("kube");
    if kind == 0 {
        kill_process(process, Signal::KILL).unwrap();
        if is_pod {
            // A new Pod, since the kubelet would wait ever longer to restart one that keeps
            // dying.
            eventually("its replacement", async || {
                Ok(pods.try_delete(&target, &Default::default()).await?)
            })
            .await;
        } else {
            eventually("it to be back", async || {
                pods.try_list(&ours)
                    .await
                    .ok()
                    .filter(|_| daemon(&target) != process)
                    .context("it is not")
            })
            .await;
        }
    }
    let filter = |verb: &str| {
        let mut command = Command::new("nsenter");
        output(
            command
                .args([
                    "-n",
                    "-t",
                    &process.as_raw_nonzero().to_string(),
                    "iptables",
                    verb,
                ])
                .args(cut.split(' '))
                .args(["-j", "DROP"]),
        )
    };
    let frozen = (kind == 1).then(|| Frozen::new(vec![process]));
    let is_cut = kind == 2 && filter("-I").map(|_| true).unwrap();
    // How long the fault lasts, not a wait for anything.
    tokio::time::sleep(lasts).await;
    drop(frozen);
    if is_cut {
        // A Pod that has ended meanwhile has taken its rules with it.
        let _ = filter("-D");
    }
    format!(
        "{} {target} for {lasts:.1?}",
        ["killed", "froze", "cut off"][kind]
    )
}
