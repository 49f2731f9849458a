//! One real csi-node among the simulated ones, in a namespace of its own, which takes the
//! measurements.

use std::time::Duration;

use futures::future::join_all;
use keyrail_e2e::{FakeNode, Mount, PodSpec, Sandbox, measure::timed, unique};
use serde_json::json;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::SCOPE;

const SAMPLES: usize = 40;
const MOUNT_EVERY: Duration = Duration::from_millis(100);

pub struct Probe {
    pub node: FakeNode,
    sandbox: Sandbox,
    /// ECDSA, so that the luck of an RSA key hides nothing.
    class: String,
}

impl Probe {
    pub async fn start() -> Self {
        let sandbox = Sandbox::new().await;
        let mut node = FakeNode::without_driver(&sandbox.cluster).await;
        node.start_driver_with(&["--log-level=info", "--ready-keys=0"])
            .await;
        Self {
            node,
            class: sandbox.quick_class(json!({})).await,
            sandbox,
        }
    }

    pub async fn prepare(&self) -> Vec<Mount> {
        let options = [SCOPE, ("class", &self.class)];
        let pod = |_| {
            self.sandbox.create(
                PodSpec::new(unique("probe"))
                    .on(&self.node.name)
                    .inline("tls", &options),
            )
        };
        join_all((0..SAMPLES).map(pod))
            .await
            .iter()
            .map(|pod| self.node.mount(pod, "tls"))
            .collect()
    }

    /// Mounts one after another, and then removes the volumes and their Pods.
    pub async fn time(&self, mounts: &[Mount]) -> Vec<Duration> {
        let mut times = Vec::new();
        for mount in mounts {
            times.push(timed(mount.publish()).await);
        }
        for mount in mounts {
            mount.unpublish().await;
            self.sandbox.pods().delete_now(mount.pod_name()).await;
        }
        times
    }
}

/// Times mounts for as long as `work` takes. They begin at a fixed rate, so a stall counts as often
/// as it would hit new Pods, and on a thread of their own, so the simulated nodes do not delay them.
pub async fn time_during<T>(
    mounts: &[Mount],
    work: impl Future<Output = T>,
) -> anyhow::Result<(T, Vec<Duration>)> {
    let (mounts, is_over) = (mounts.to_vec(), CancellationToken::new());
    let (stop, runtime) = (
        is_over.clone(),
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?,
    );
    let timing = tokio::task::spawn_blocking(move || {
        let turns = (0..)
            .zip(&mounts)
            .map(|(turn, mount)| again_and_again(mount, turn, &stop));
        runtime.block_on(join_all(turns)).concat()
    });
    let done = work.await;
    is_over.cancel();
    Ok((done, timing.await?))
}

async fn again_and_again(mount: &Mount, turn: u32, stop: &CancellationToken) -> Vec<Duration> {
    let (mut times, mut next) = (Vec::new(), Instant::now() + MOUNT_EVERY * turn);
    while stop.run_until_cancelled(sleep_until(next)).await.is_some() {
        times.push(timed(mount.publish()).await);
        mount.unpublish().await;
        next += MOUNT_EVERY * SAMPLES as u32;
    }
    times
}
