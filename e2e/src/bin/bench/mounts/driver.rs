//! Makes the kubelet's calls to any driver's socket, and times them.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use futures::future::join_all;
use keyrail_e2e::{
    FakeNode, Mount, Options, PodSpec, Sandbox,
    kinds::CLAIM,
    measure::{median_and_tail, percentile, timed, until_idle},
    name, unique,
};

pub const BURST: usize = 100;
pub const ONE_BY_ONE: usize = 100;

pub struct Driver {
    pub sandbox: Sandbox,
    pub node: String,
    pub kubelet: PathBuf,
    pub socket: PathBuf,
}

impl Driver {
    /// Starts csi-node, and mounts a volume with an RSA key. While that stays, each start makes keys ahead.
    pub async fn in_use(node: &mut FakeNode, sandbox: Sandbox) -> (Self, Vec<Mount>) {
        let driver = Self {
            sandbox,
            node: node.name.clone(),
            kubelet: node.root.path().into(),
            socket: node.socket(),
        };
        super::calls::start_as_installed(node).await;
        let mounts = driver.prepare_inline(4, &[super::SCOPE]).await;
        at_once(&mounts).await;
        (driver, mounts)
    }

    /// Pods with claim-backed volumes, once Kubernetes has nothing left to do for them.
    pub async fn prepare(&self, count: usize, options: Options<'_>) -> Vec<Mount> {
        let pod = |_| {
            let pod = PodSpec::new(unique("web"))
                .on(&self.node)
                .with("subdomain", "web");
            self.sandbox
                .create(pod.with_listener().claim("tls", options))
        };
        let (pods, claims) = (
            join_all((0..count).map(pod)).await,
            self.sandbox.objects(CLAIM),
        );
        for pod in &pods {
            claims
                .until(&format!("{}-tls", name(pod)), "to be bound", |it| {
                    it["status"]["phase"] == "Bound"
                })
                .await;
        }
        until_idle().await;
        pods.iter()
            .map(|pod| Mount::new(&self.kubelet, &self.socket, pod, "tls"))
            .collect()
    }

    /// As a node has at most 110 Pods by default, each of these has several inline volumes.
    pub async fn prepare_inline(&self, count: usize, options: Options<'_>) -> Vec<Mount> {
        const VOLUMES: [&str; 4] = ["a", "b", "c", "d"];
        let pod = |_| {
            let pod = PodSpec::new(unique("web")).on(&self.node);
            self.sandbox.create(
                VOLUMES
                    .iter()
                    .fold(pod, |pod, name| pod.inline(name, options)),
            )
        };
        let pods = join_all((0..count / VOLUMES.len()).map(pod)).await;
        let mounts = |pod| VOLUMES.map(|name| Mount::new(&self.kubelet, &self.socket, pod, name));
        pods.iter().flat_map(mounts).collect()
    }

    pub async fn one_by_one(&self, options: Options<'_>) -> String {
        median_and_tail(&in_turn(&self.prepare(ONE_BY_ONE, options).await).await)
    }

    pub async fn deleting(&self) -> String {
        let mut times = Vec::new();
        for mount in self.prepare(5, &[super::LISTENER]).await {
            self.sandbox.pods().delete(mount.pod_name()).await;
            let start = Instant::now();
            if let Err(status) = mount.try_publish().await {
                return format!("fails: {}", status.message());
            }
            times.push(start.elapsed());
        }
        format!("{:.0?}, worst of 5", percentile(times, 100))
    }
}

pub async fn in_turn(mounts: &[Mount]) -> Vec<Duration> {
    let mut times = Vec::new();
    for mount in mounts {
        times.push(timed(mount.publish()).await);
    }
    unpublish(mounts).await;
    times
}

pub async fn at_once(mounts: &[Mount]) -> Duration {
    timed(join_all(mounts.iter().map(Mount::publish))).await
}

pub async fn unpublish(mounts: &[Mount]) {
    join_all(mounts.iter().map(Mount::unpublish)).await;
}
