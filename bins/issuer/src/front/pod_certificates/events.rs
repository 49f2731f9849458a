//! Tells a Pod what became of its requests. An open request has no field that could say why.
//!
//! The Events have the form and the reasons of csi-node's, so `explain` reads both alike.

use std::{collections::HashMap, time::Duration};

use keyrail_api::pod;
use keyrail_kube::{CallError, Key, event::Reporter};
use keyrail_runtime::clock;
use keyrail_volume::{Notice, Reason};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::case::Case;

/// `explain` takes an older Event to be out of date.
const REPEAT_AFTER: Duration = Duration::from_secs(600);
/// For a message that changes while its reason stays, as one with a time in it does.
const REWORD_AFTER: Duration = Duration::from_secs(30);

pub struct Events {
    reporter: Reporter,
    /// For each open request, the cause that its Pod was last told, and when.
    told: Mutex<HashMap<Key, (Notice, Instant)>>,
}

impl Events {
    pub fn new(reporter: Reporter) -> Self {
        Self {
            reporter,
            told: Mutex::default(),
        }
    }

    pub async fn waiting(&self, case: &Case<'_>, cause: Notice) {
        let is_known = |(told, when): &(Notice, Instant)| {
            let lasts = if *told == cause {
                REPEAT_AFTER
            } else {
                REWORD_AFTER
            };
            told.reason == cause.reason && when.elapsed() < lasts
        };
        if cause.is(Reason::Starting) || self.told.lock().get(&key(case)).is_some_and(is_known) {
            return;
        }
        let reason = if case.is_renewal() {
            Reason::RenewalFailed.name()
        } else {
            &cause.reason
        };
        if self.warn(case, occasion(), reason, &cause.message).await {
            let mut told = self.told.lock();
            told.retain(|_, (_, when)| when.elapsed() < REPEAT_AFTER * 2);
            told.insert(key(case), (cause, Instant::now()));
        }
    }

    pub async fn issued(&self, case: &Case<'_>, warnings: &[Notice]) {
        let has_waited = self.told.lock().remove(&key(case)).is_some();
        if has_waited && case.is_renewal() {
            let pod = pod::reference(&case.request.pod);
            let message = about_volume(case, "its certificate is renewed");
            is_written(
                self.reporter
                    .inform_on(occasion(), &pod, Reason::VolumeRecovered.name(), &message)
                    .await,
            );
        }
        for warning in warnings {
            self.warn(case, 0, &warning.reason, &warning.message).await;
        }
    }

    pub async fn denied(&self, case: &Case<'_>, cause: &Notice) {
        self.told.lock().remove(&key(case));
        // No kubelet that runs the Pod waits for any other request.
        if case.volume().is_some() {
            let message = format!("its request is denied, so the Pod must be replaced: {cause}");
            let reason = if case.is_renewal() {
                Reason::RenewalFailed.name()
            } else {
                &cause.reason
            };
            self.warn(case, 0, reason, &message).await;
        }
    }

    /// Returns whether the Event was written.
    async fn warn(&self, case: &Case<'_>, occasion: u64, reason: &str, message: &str) -> bool {
        let (pod, message) = (
            pod::reference(&case.request.pod),
            about_volume(case, message),
        );
        is_written(
            self.reporter
                .warn_on(occasion, &pod, reason, &message)
                .await,
        )
    }
}

fn key(case: &Case<'_>) -> Key {
    Key::new(&case.request.pod.namespace, &case.request.name)
}

fn occasion() -> u64 {
    clock::now().as_second().unsigned_abs()
}

fn about_volume(case: &Case<'_>, message: &str) -> String {
    match case.volume() {
        Some(volume) => format!("volume {volume}: {message}"),
        None => message.to_owned(),
    }
}

fn is_written(outcome: Result<(), CallError>) -> bool {
    outcome
        .inspect_err(|error| tracing::debug!(%error, "cannot write an Event"))
        .is_ok()
}
