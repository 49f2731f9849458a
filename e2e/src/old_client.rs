use kube::api::ListParams;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::{Cluster, kinds::OLD_CLASS};

/// Reads `v1alpha1` again and again, with no retry, until it is finished.
pub struct OldClient(CancellationToken, JoinHandle<usize>);

impl OldClient {
    pub fn start(cluster: &Cluster) -> Self {
        let (classes, stop) = (cluster.all(OLD_CLASS), CancellationToken::new());
        let stopped = stop.clone();
        let reading = async move {
            let (mut reads, mut pace) = (
                0,
                tokio::time::interval(std::time::Duration::from_millis(40)),
            );
            while stopped.run_until_cancelled(pace.tick()).await.is_some() {
                classes.get("tls").await;
                assert!(
                    !classes
                        .try_list(&ListParams::default().limit(500))
                        .await
                        .unwrap()
                        .is_empty()
                );
                reads += 2;
            }
            reads
        };
        Self(stop, tokio::spawn(reading))
    }

    pub async fn finish_without_error(self) {
        self.0.cancel();
        eprintln!("{} reads of v1alpha1, and no error", self.1.await.unwrap());
    }
}
