//! One fault at a time, to a process of the dev cluster. The next does not wait for the last one's
//! recovery.

use std::{fmt, process::Command, time::Duration};

use anyhow::Context;
use keyrail_e2e::{
    Cluster, Frozen, SYSTEM, Workload, daemon, eventually, is_ready, kinds::POD, name, output,
    text, vault::Vault,
};
use kube::api::ListParams;
use rustix::process::{Signal, kill_process};

/// Long enough to lose a Lease and a connection to the bus.
const LONG: Duration = Duration::from_secs(18);

pub struct Fault {
    /// A binary of Keyrail's, or another program.
    pub part: String,
    kind: Kind,
    lasted: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Kill,
    Freeze,
    Cut,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.kind {
            Kind::Kill => "killed",
            Kind::Freeze => "froze",
            Kind::Cut => "cut off",
        };
        write!(f, "{verb} {} for {:.1?}", self.part, self.lasted)
    }
}

/// What a fault hits, and so how it comes back from a kill.
enum Target {
    /// The dev cluster starts it again.
    Daemon,
    Pod(String),
    Vault,
}

pub async fn inflict(cluster: &Cluster, vault: &Vault, chance: &mut fastrand::Rng) -> Fault {
    let (pods, ours) = (
        cluster.within(SYSTEM, POD),
        ListParams::default().labels("app.kubernetes.io/part-of=keyrail"),
    );
    let (kind, pick, brief) = (
        [Kind::Kill, Kind::Freeze, Kind::Cut][chance.usize(..3)],
        chance.usize(..),
        Duration::from_millis(chance.u64(500..2500)),
    );
    let lasts = if kind != Kind::Kill && chance.usize(..16) == 0 {
        LONG
    } else {
        brief
    };
    let of_cluster = |name: &str, cut: &str| {
        (
            Target::Daemon,
            name.to_owned(),
            daemon(name),
            cut.to_owned(),
        )
    };
    let (target, part, process, cut) = match chance.usize(..14) {
        0 => of_cluster("kube-apiserver", "INPUT -p tcp --dport 6443"),
        // The test itself runs on node1, and would be cut off with it.
        1 if kind != Kind::Cut => of_cluster("kubelet-node1", ""),
        1 | 2 => of_cluster("kubelet-node2", "OUTPUT -p tcp --dport 6443"),
        3 => {
            let port = vault.address.rsplit_once(':').unwrap().1;
            (
                Target::Vault,
                "vault".to_owned(),
                vault.process(),
                format!("INPUT -p tcp --dport {port}"),
            )
        }
        _ => {
            eventually("a Pod to disturb", async || {
                let mut ready = pods.try_list(&ours).await?;
                ready.retain(|pod| {
                    is_ready(pod)
                        && pod["metadata"]["deletionTimestamp"].is_null()
                        && (kind != Kind::Cut || pod["spec"]["hostNetwork"] != true)
                });
                let pod = ready
                    .get(pick % ready.len().max(1))
                    .context("none is ready")?;
                Ok((
                    Target::Pod(name(pod).to_owned()),
                    text(&pod["metadata"]["labels"]["app.kubernetes.io/name"]).to_owned(),
                    Workload::running_process_of(pod).context("it has no process")?,
                    "INPUT".to_owned(),
                ))
            })
            .await
        }
    };
    match (kind, &target) {
        (Kind::Kill, Target::Vault) => vault.crash(),
        (Kind::Kill, Target::Pod(name)) => {
            kill_process(process, Signal::KILL).unwrap();
            // A new Pod, since the kubelet would wait ever longer to restart one that keeps dying.
            eventually("its replacement", async || {
                Ok(pods.try_delete(name, &Default::default()).await?)
            })
            .await;
        }
        (Kind::Kill, Target::Daemon) => {
            kill_process(process, Signal::KILL).unwrap();
            eventually("it to be back", async || {
                pods.try_list(&ours)
                    .await
                    .ok()
                    .filter(|_| daemon(&part) != process)
                    .context("it is not")
            })
            .await;
        }
        _ => {}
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
    let frozen = (kind == Kind::Freeze).then(|| Frozen::new(vec![process]));
    let is_cut = kind == Kind::Cut && filter("-I").map(|_| true).unwrap();
    // How long the fault lasts, not a wait for anything.
    tokio::time::sleep(lasts).await;
    drop(frozen);
    if is_cut {
        // A Pod that has ended meanwhile has taken its rules with it.
        let _ = filter("-D");
    }
    if let (Kind::Kill, Target::Vault) = (kind, target) {
        vault.unseal().await;
    }
    Fault {
        part,
        kind,
        lasted: lasts,
    }
}
