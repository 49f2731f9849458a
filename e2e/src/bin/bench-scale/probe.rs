//! One real csi-node among the simulated ones, in a namespace of its own, which takes the
//! measurements.

use std::time::Duration;

use futures::future::join_all;
use keyrail_e2e::{FakeNode, Mount, PodSpec, Sandbox, measure::timed, unique};
use serde_json::json;

use crate::SCOPE;

const SAMPLES: usize = 40;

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
        // Nothing is done ahead, or a mount would show nothing of the bus and the issuer.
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
