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
/// A cause that comes back is said again, so that the newest Event is true. This bounds the flapping.
const SAY_RETURN_AFTER: Duration = Duration::from_secs(20);
const RETRY_AFTER: Duration = Duration::from_secs(2);
const TRIES: usize = 3;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Told {
    pod: PodId,
    volume: ObjectName,
    notice: Notice,
    is_wait: bool,
}

pub struct Events {
    queue: mpsc::Sender<Told>,
    /// Until when each is not said again.
    quiet: Arc<Mutex<HashMap<Told, Instant>>>,
}

impl Events {
    pub fn start(client: Client, node: &ObjectName) -> Self {
        let reporter = Reporter {
            client,
            component: "keyrail-csi-node",
            node: Some(node.to_string()),
        };
        let (queue, queued) = mpsc::channel(QUEUE);
        let events = Self {
            queue,
            quiet: Arc::default(),
        };
        let quiet = events.quiet.clone();
        tokio::spawn(async move {
            let write = async |told: Told| {
                if let Err(error) = write(&reporter, &told).await {
                    tracing::warn!(pod = %told.pod, %error, "cannot write an Event");
                    quiet.lock().insert(told, Instant::now() + SAY_RETURN_AFTER);
                }
            };
            ReceiverStream::new(queued)
                .for_each_concurrent(AT_ONCE, write)
                .await;
        });
        events
    }

    /// Logs `notice` and makes it an Event, unless that was done a short while ago.
    pub fn tell(&self, pod: &PodId, volume: &ObjectName, notice: &Notice) {
        self.offer(Told {
            pod: pod.clone(),
            volume: volume.clone(),
            notice: notice.clone(),
            is_wait: false,
        });
    }

    /// The same for what a volume waits for, which replaces what it waited for before.
    pub fn tell_wait(&self, pod: &PodId, volume: &ObjectName, notice: &Notice) {
        self.offer(Told {
            pod: pod.clone(),
            volume: volume.clone(),
            notice: notice.clone(),
            is_wait: true,
        });
    }

    fn offer(&self, told: Told) {
        let (now, mut quiet) = (Instant::now(), self.quiet.lock());
        if quiet.get(&told).is_some_and(|until| now < *until) {
            return;
        }
        tracing::warn!(pod = %told.pod, reason = told.notice.reason, "volume {}: {}", told.volume, told.notice);
        quiet.retain(|earlier, until| {
            if told.is_wait
                && earlier.is_wait
                && (&earlier.pod, &earlier.volume) == (&told.pod, &told.volume)
            {
                *until = (now + SAY_RETURN_AFTER).min(*until);
            }
            now < *until
        });
        if self.queue.try_send(told.clone()).is_ok() {
            quiet.insert(told, now + SAY_AGAIN_AFTER);
        }
    }
}

async fn write(
    reporter: &Reporter,
    Told {
        pod,
        volume,
        notice,
        ..
    }: &Told,
) -> Result<(), CallError> {
    let (about, message) = (pod::reference(pod), format!("volume {volume}: {notice}"));
    let occasion = fastrand::u64(..);
    for tries in 1.. {
        match reporter
            .warn_on(occasion, &about, &notice.reason, &message)
            .await
        {
            // Our admission policy refuses until its own watch has shown the Pod.
            Err(CallError::Status { code: 422, .. }) if tries < TRIES => {
                tokio::time::sleep(RETRY_AFTER).await
            }
            // The namespace is going or gone.
            Err(CallError::Status { code: 404, .. }) => break,
            Err(CallError::Status { code: 403, message })
                if message.contains("being terminated") =>
            {
                break;
            }
            written => return written,
        }
    }
    Ok(())
}
