//! Asks the issuer whether a SecretClass can serve a namespace, and caches the answers.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream};
use keyrail_api::gate::Purpose;
use keyrail_bus::Bus;
use keyrail_messages::classes::{CanServe, ClassChanged};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};

use crate::verdict::{Dependency, Lookup, Unmet};

const TIMEOUT: Duration = Duration::from_millis(1500);
/// Polling makes up for `ClassChanged` reports that were lost.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const CONCURRENCY: usize = 16;
/// Pods can name any number of classes, so each poll takes a random sample of at most this many
/// from one namespace.
const MAX_PER_NAMESPACE: usize = 64;

pub async fn ask(bus: &Bus, class: &Dependency) -> Lookup {
    let question = CanServe {
        class: class.name.clone(),
        namespace: class.namespace.clone(),
        as_signer: class.purpose == Purpose::Signer,
        is_default_socket: class.purpose == Purpose::DefaultSocket,
    };
    let answer = bus
        .ask(&question, TIMEOUT)
        .await
        .map_err(|error| Unmet::Unreadable(error.to_string()))?;
    answer
        .into_result()
        .map(|_| Arc::default())
        .map_err(|notice| Unmet::CannotServe(notice.message))
}

/// The latest answers about the classes that something waits for.
#[derive(Default)]
pub struct ClassCache {
    answers: Mutex<HashMap<Dependency, Lookup>>,
    more_wanted: Notify,
}

impl ClassCache {
    /// The cached answer. A new class is `Pending` until `run` has asked about it.
    pub fn get(&self, class: &Dependency) -> Lookup {
        let mut answers = self.answers.lock();
        let answer = answers.entry(class.clone()).or_insert_with(|| {
            self.more_wanted.notify_one();
            Err(Unmet::Pending)
        });
        answer.clone()
    }

    pub fn retain(&self, wanted: &HashSet<Dependency>) {
        self.answers
            .lock()
            .retain(|class, _| wanted.contains(class));
    }

    /// Refreshes the cache for ever, and notifies `changed` when an answer changes.
    pub async fn run(&self, bus: &Bus, changed: &Notify) {
        let mut announcements = match bus.reports::<ClassChanged>().await {
            Ok(reports) => reports.left_stream(),
            Err(_) => stream::empty().right_stream(),
        }
        .fuse();
        loop {
            let mut wanted = Vec::from_iter(self.answers.lock().keys().cloned());
            let mut counts = HashMap::new();
            fastrand::shuffle(&mut wanted);
            wanted.retain(|class| {
                *counts
                    .entry(class.namespace.clone())
                    .and_modify(|n| *n += 1)
                    .or_insert(0)
                    < MAX_PER_NAMESPACE
            });
            let refresh = async |class: Dependency| {
                let answer = ask(bus, &class).await;
                if let Some(cached) = self
                    .answers
                    .lock()
                    .get_mut(&class)
                    .filter(|cached| **cached != answer)
                {
                    *cached = answer;
                    changed.notify_one();
                }
            };
            stream::iter(wanted)
                .map(refresh)
                .buffer_unordered(CONCURRENCY)
                .count()
                .await;
            tokio::select! {
                Some(_) = announcements.next() => while let Some(Some(_)) = announcements.next().now_or_never() {},
                () = self.more_wanted.notified() => {}
                () = sleep(POLL_INTERVAL) => {}
            }
        }
    }
}
