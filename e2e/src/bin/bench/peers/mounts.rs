//! Mounts, beside those of cert-manager's driver.

use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use keyrail_e2e::{
    FakeNode, Mount, PodSpec, Sandbox,
    cert_manager::real,
    measure::{CpuTimes, timed, until_idle},
    outside::Server,
    unique,
};
use rustix::mount::{UnmountFlags, unmount};
use serde_json::json;
use tempfile::TempDir;

use super::{heading, median, memory_row, row};
use crate::mounts::{
    SCOPE,
    calls::{start_as_installed, until_stocked},
    driver::{BURST, Driver, at_once, unpublish},
};

const ALONE: usize = 40;
const BURSTS: usize = 3;
const UNLIMITED: [&str; 2] = ["--kube-api-qps=100000", "--kube-api-burst=100000"];

struct Peer {
    server: Server,
    home: TempDir,
}

impl Peer {
    async fn start(program: &str, flags: &[&str]) -> Result<Self> {
        let home = tempfile::tempdir()?;
        let [socket, data] = ["csi.sock", "data"].map(|it| home.path().join(it));
        Ok(Self {
            server: real::driver(program, &socket, &data, flags).await,
            home,
        })
    }

    async fn prepare(
        &self,
        sandbox: &Sandbox,
        node: &str,
        count: usize,
        (algorithm, size): (&str, &str),
    ) -> Vec<Mount> {
        let attributes = json!({
            "csi.cert-manager.io/issuer-name": "ca",
            "csi.cert-manager.io/dns-names": "web.${POD_NAMESPACE}.svc.cluster.local",
            "csi.cert-manager.io/key-algorithm": algorithm,
            "csi.cert-manager.io/key-size": size,
            "csi.cert-manager.io/key-encoding": "PKCS8",
        });
        let source = json!({"driver": "csi.cert-manager.io", "readOnly": true, "volumeAttributes": attributes});
        let (home, socket) = (self.home.path(), self.home.path().join("csi.sock"));
        let one = async |_| {
            let pod = PodSpec::new(unique("web"))
                .on(node)
                .volume("tls", "csi", source.clone());
            let mut mount = Mount::new(home, &socket, &sandbox.create(pod).await, "tls");
            mount.request.readonly = true;
            mount
        };
        join_all((0..count).map(one)).await
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = unmount(self.home.path().join("data/inmemfs"), UnmountFlags::DETACH);
    }
}

pub async fn compare(controller: &str, crds: &str, program: &str) -> Result<()> {
    let (sandbox, theirs) = tokio::join!(Sandbox::new(), Sandbox::new());
    let _controller = real::quickest(&theirs, controller, crds, true).await;
    // It polls for its certificate, so one mount can be quicker under its usual limit on API calls.
    let peers = [
        Peer::start(program, &UNLIMITED).await?,
        Peer::start(program, &[]).await?,
    ];
    let (mut node, elsewhere) = (
        FakeNode::without_driver(&sandbox.cluster).await,
        FakeNode::without_driver(&sandbox.cluster).await,
    );
    until_idle().await;
    start_as_installed(&mut node).await;
    // How long it is watched, not a wait for anything.
    tokio::time::sleep(Duration::from_secs(10)).await;
    let start = CpuTimes::of_process(node.driver().id());
    heading("cert-manager's driver");
    memory_row(node.driver().id(), peers[0].server.id());

    let (driver, _) = Driver::in_use(&mut node, sandbox).await;
    let ecdsa = driver.sandbox.quick_class(json!({})).await;
    let mut profiles = Vec::new();
    for (key, class) in [(("ECDSA", "256"), &*ecdsa), (("RSA", "2048"), "tls")] {
        let (ours, name) = (
            driver
                .prepare_inline(BURST, &[SCOPE, ("class", class)])
                .await,
            key.0,
        );
        let prepare = async |peer: usize, count| {
            peers[peer]
                .prepare(&theirs, &elsewhere.name, count, key)
                .await
        };
        let at_rest = async |node: &FakeNode| {
            if name == "RSA" {
                until_stocked(node).await;
            }
            until_idle().await;
        };
        let (unlimited, limited) = (prepare(0, ALONE).await, prepare(1, ALONE).await);
        let mut times: [Vec<_>; 3] = Default::default();
        at_rest(&node).await;
        for number in 0..ALONE {
            for (mounts, times) in [&ours, &unlimited, &limited].into_iter().zip(&mut times) {
                times.push(timed(mounts[number].publish()).await);
            }
        }
        unpublish(&[&ours[..ALONE], &unlimited, &limited].concat()).await;
        row(
            &format!("One mount, {name}"),
            median(&times[0]),
            median(&times[1]).min(median(&times[2])),
        );

        let (mut own, mut others, mut cpu) = (Vec::new(), Vec::new(), CpuTimes::default());
        for _ in 0..BURSTS {
            let mounts = prepare(0, BURST).await;
            at_rest(&node).await;
            others.push(at_once(&mounts).await);
            unpublish(&mounts).await;
            until_idle().await;
            own.push(cpu.during(at_once(&ours)).await);
            unpublish(&ours).await;
            // A new csi-node fills its pool at once, and would otherwise do so in the peer's turn.
            start_as_installed(&mut node).await;
        }
        row(
            &format!("{BURST} at once, {name}"),
            median(&own),
            median(&others),
        );
        profiles.push(format!(
            "CPU for each of Keyrail's {BURST}, {name}: {}",
            cpu.per(BURST * BURSTS)
        ));
    }
    println!(
        "\ncsi-node's CPU in its first 10 s, with no RSA in use: {start:?}\n{}",
        profiles.join("\n")
    );
    Ok(())
}
