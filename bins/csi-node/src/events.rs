//! Tells a Pod's owner what happens to its volumes, without ever holding up a mount.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::StreamExt;
use keyrail_api::pod;
use keyrail_kube::{CallError, event::Reporter};
use keyrail_volume::{Notice, ObjectName, PodId};
use kube::Client;
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::Instant};
use tokio_stream::wrappers::ReceiverStream;

const QUEUE: usize = 4096;
const AT_ONCE: usize = 4;
/// Events expire, so a cause that lasts is offered again.
const SAY_AGAIN_AFTER: Duration = Duration::from_secs(600);

type Told = (PodId, Notice);

pub struct Events {
    queue: mpsc::Sender<Told>,
    recent: Arc<Mutex<HashMap<Told, Instant>>>,
}

impl Events {
    pub fn start(client: Client, node: &ObjectName) -> Self {
        let reporter = Reporter { client, component: "keyrail-csi-node", node: Some(node.to_string()) };
        let (queue, queued) = mpsc::channel(QUEUE);
        let events = Self { queue, recent: Arc::default() };
        let recent = events.recent.clone();
        tokio::spawn(async move {
            let write = async |told: Told| {
                let (pod, notice) = &told;
                if let Err(error) = reporter.warn(&pod::reference(pod), &notice.reason, &notice.message).await {
                    tracing::warn!(%pod, %error, "cannot write an Event");
                    // A refusal, as in a namespace that is being deleted, would only be repeated.
                    if !matches!(error, CallError::Status { code: 403 | 404 | 422, .. }) {
                        recent.lock().remove(&told);
                    }
                }
            };
            ReceiverStream::new(queued).for_each_concurrent(AT_ONCE, write).await;
        });
        events
    }

    /// Logs `notice` and makes it an Event, unless that was done a short while ago.
    pub fn tell(&self, pod: &PodId, volume: &ObjectName, notice: &Notice) {
        let notice = Notice { reason: notice.reason.clone(), message: format!("volume {volume}: {notice}") };
        let told = (pod.clone(), notice);
        let is_recent = |said: &Instant| said.elapsed() < SAY_AGAIN_AFTER;
        let mut recent = self.recent.lock();
        if recent.get(&told).is_some_and(is_recent) {
            return;
        }
        tracing::warn!(%pod, reason = told.1.reason, "{}", told.1);
        recent.retain(|_, said| is_recent(said));
        if self.queue.try_send(told.clone()).is_ok() {
            recent.insert(told, Instant::now());
        }
    }
}
