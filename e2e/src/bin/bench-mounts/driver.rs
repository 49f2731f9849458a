//! Makes the kubelet's calls to any driver's socket, and times them.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use futures::future::join_all;
use keyrail_e2e::{
    Mount, Options, PodSpec, Sandbox,
    kinds::CLAIM,
    measure::{percentile, timed, until_idle},
    name, unique,
};

pub const BURST: usize = 100;
pub const ONE_BY_ONE: usize = 40;

pub struct Driver {
    pub sandbox: Sandbox,
    pub node: String,
    pub kubelet: PathBuf,
    pub socket: PathBuf,
}

impl Driver {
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

    pub async fn remove(&self, mounts: &[Mount]) {
        let pods = self.sandbox.pods();
        join_all(mounts.iter().map(|mount| pods.delete_now(mount.pod_name()))).await;
    }

    pub async fn one_by_one(&self, options: Options<'_>) -> String {
        in_turn(&self.prepare(ONE_BY_ONE, options).await).await
    }

    pub async fn deleting(&self) -> String {
        let mut times = Vec::new();
        for mount in self.prepare(5, &[crate::LISTENER]).await {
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

/// The median.
pub async fn in_turn(mounts: &[Mount]) -> String {
    let mut times = Vec::new();
    for mount in mounts {
        times.push(timed(mount.publish()).await);
    }
    unpublish(mounts).await;
    format!("{:.2?}", percentile(times, 50))
}

pub async fn at_once(mounts: &[Mount]) -> Duration {
    timed(join_all(mounts.iter().map(Mount::publish))).await
}

pub async fn unpublish(mounts: &[Mount]) {
    join_all(mounts.iter().map(Mount::unpublish)).await;
}
