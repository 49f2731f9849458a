//! Whether SecretClasses can serve, as the issuer tells it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream};
use keyrail_bus::{
    Bus,
    classes::{CanServe, ClassChanged},
};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};

use crate::verdict::{Lack, Sight, Thing};

const PATIENCE: Duration = Duration::from_millis(1500);
/// For news that was lost.
const ASK_EVERY: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 16;

pub async fn ask(bus: &Bus, class: &Thing) -> Sight {
    let question = CanServe {
        class: class.name.clone(),
        namespace: class.namespace.clone(),
    };
    let answer = bus
        .ask(&question, PATIENCE)
        .await
        .map_err(|error| Lack::Unreadable(error.to_string()))?;
    answer
        .into_result()
        .map(|_| Arc::default())
        .map_err(|notice| Lack::CannotServe(notice.message))
}

/// The latest answers about the classes that something waits for.
#[derive(Default)]
pub struct Answers {
    known: Mutex<HashMap<Thing, Sight>>,
    more_wanted: Notify,
}

impl Answers {
    pub fn get(&self, class: &Thing) -> Sight {
        let mut known = self.known.lock();
        let answer = known.entry(class.clone()).or_insert_with(|| {
            self.more_wanted.notify_one();
            Err(Lack::Pending)
        });
        answer.clone()
    }

    pub fn keep_only(&self, wanted: &HashSet<Thing>) {
        self.known.lock().retain(|class, _| wanted.contains(class));
    }

    /// Keeps the answers current, for ever.
    pub async fn follow(&self, bus: &Bus, changed: &Notify) {
        let mut news = match bus.reports::<ClassChanged>().await {
            Ok(reports) => reports.left_stream(),
            Err(_) => stream::empty().right_stream(),
        }
        .fuse();
        loop {
            let wanted: Vec<_> = self.known.lock().keys().cloned().collect();
            let refresh = async |class: Thing| {
                let answer = ask(bus, &class).await;
                if let Some(known) = self
                    .known
                    .lock()
                    .get_mut(&class)
                    .filter(|known| **known != answer)
                {
                    *known = answer;
                    changed.notify_one();
                }
            };
            stream::iter(wanted)
                .map(refresh)
                .buffer_unordered(AT_ONCE)
                .count()
                .await;
            tokio::select! {
                Some(_) = news.next() => while let Some(Some(_)) = news.next().now_or_never() {},
                () = self.more_wanted.notified() => {}
                () = sleep(ASK_EVERY) => {}
            }
        }
    }
}
