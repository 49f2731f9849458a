//! Writes that follow from an admission call, made after it is answered.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use keyrail_kube::work_off;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{
    gate::Gate,
    jobs::{Job, Ticket},
};

/// Beyond these, a report is dropped. Its caller has had the answer all the same.
const MOST: usize = 1000;
const TRIED_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Outbox {
    waiting: Mutex<HashMap<Ticket, Instant>>,
    posted: Notify,
}

impl Outbox {
    pub fn post(&self, job: Job) {
        let mut waiting = self.waiting.lock();
        if waiting.len() < MOST {
            waiting.insert(job.into(), Instant::now());
            self.posted.notify_one();
        }
    }

    pub async fn deliver(&self, gate: &Gate) {
        let due = || {
            let mut waiting = self.waiting.lock();
            waiting.retain(|ticket, posted| {
                posted.elapsed() < TRIED_FOR && !gate.writer.has_told(ticket)
            });
            waiting.keys().cloned().collect()
        };
        let perform = async |ticket: &Ticket| {
            gate.writer
                .perform(ticket)
                .await
                .map(|()| self.forget(ticket))
        };
        work_off(due, async || self.posted.notified().await, perform).await;
    }

    fn forget(&self, ticket: &Ticket) {
        self.waiting.lock().remove(ticket);
    }
}
