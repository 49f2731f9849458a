//! A queue for writes that an admission call causes, so that the response need not wait for them.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use keyrail_kube::run_fair_work_queue;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::jobs::{Job, QueuedJob, Writer};

/// Further jobs are dropped. They are only reports, and the caller has had its response.
const MAX_PER_NAMESPACE: usize = 1000;
const RETRY_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Outbox {
    waiting: Mutex<HashMap<QueuedJob, Instant>>,
    posted: Notify,
}

impl Outbox {
    pub fn post(&self, job: Job) {
        let mut waiting = self.waiting.lock();
        let queued = QueuedJob::from(job);
        if waiting
            .keys()
            .filter(|other| other.namespace() == queued.namespace())
            .count()
            < MAX_PER_NAMESPACE
        {
            waiting.insert(queued, Instant::now());
            self.posted.notify_one();
        }
    }

    pub async fn deliver(&self, writer: &Writer) {
        let due = || {
            let mut waiting = self.waiting.lock();
            waiting.retain(|_, posted| posted.elapsed() < RETRY_FOR);
            waiting.keys().cloned().collect()
        };
        let perform =
            async |queued: &QueuedJob| writer.perform(queued).await.map(|()| self.forget(queued));
        run_fair_work_queue(
            due,
            QueuedJob::namespace,
            async || self.posted.notified().await,
            perform,
        )
        .await;
    }

    fn forget(&self, queued: &QueuedJob) {
        self.waiting.lock().remove(queued);
    }
}
