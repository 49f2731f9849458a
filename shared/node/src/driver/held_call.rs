//! A NodePublishVolume call that is held open while its volume waits for something.
//!
//! After a failed call the kubelet pauses for up to two minutes. A held one goes on the moment its
//! cause is gone.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use keyrail_api::pod::PodFacts;
use keyrail_runtime::CancellationToken;
use keyrail_volume::{Notice, ObjectName, Reason};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::{DriverInfo, Failure, Request};
use crate::{
    context::Context,
    pods::{Found, left_out},
};

const READ_POD_EVERY: Duration = Duration::from_secs(1);

/// One open call. Its driver waits through it, and ends it with [`Self::finish`].
pub struct HeldCall {
    context: Arc<Context>,
    driver: DriverInfo,
    /// What the kubelet asks for.
    pub request: Arc<Request>,
    /// Earlier than the kubelet's own deadline, so that its Event gives the cause rather than a
    /// timeout.
    pub deadline: Instant,
    /// Ends the wait early. A stop of the process cancels it too.
    pub cancel: CancellationToken,
    unpublished: CancellationToken,
    started: Instant,
    /// The volume's name in the Pod's spec, where that is not its directory's.
    name: OnceLock<ObjectName>,
    /// What the call last waited for.
    waiting: Mutex<Option<(Notice, keyrail_runtime::Counted)>>,
}

impl HeldCall {
    pub(super) fn new(
        context: Arc<Context>,
        driver: DriverInfo,
        request: Request,
        deadline: Instant,
    ) -> Self {
        Self {
            cancel: context.stop.child_token(),
            context,
            request: Arc::new(request),
            driver,
            unpublished: CancellationToken::new(),
            deadline,
            started: Instant::now(),
            name: OnceLock::new(),
            waiting: Mutex::default(),
        }
    }

    /// Makes every wait end once `unpublished` is cancelled.
    pub fn end_when(&mut self, unpublished: &CancellationToken) {
        self.unpublished = unpublished.clone();
    }

    /// The name by which Events call the volume.
    pub fn volume_name(&self) -> &ObjectName {
        self.name.get().unwrap_or(&self.request.target.directory)
    }

    /// For a claim, whose directory has the name of its PersistentVolume.
    pub fn set_volume_name(&self, name: &ObjectName) {
        self.name.get_or_init(|| name.clone());
    }

    /// Runs a step that may wait, for as long as the call may be held.
    pub async fn hold<T>(
        &self,
        step: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        tokio::select! {
            biased;
            () = self.unpublished.cancelled() => return Err(Failure::Unpublished),
            outcome = step => return outcome,
            () = sleep_until(self.deadline) => {}
            () = self.cancel.cancelled() => {}
        }
        let waiting = self.waiting.lock().take();
        Err(waiting.map_or_else(Failure::ended_early, |(cause, _)| {
            Failure::StillWaiting(cause)
        }))
    }

    /// Like [`Self::hold`], but the Pod's deletion ends the wait too.
    pub async fn hold_while_pod_lives<T>(
        &self,
        step: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let pods = &self.context.pods;
        let departure = async {
            loop {
                let changes = pods.changes();
                if let Err(failure) = self.live_pod().await {
                    return failure;
                }
                pods.until_departure(&self.request.pod, changes).await;
            }
        };
        let race = async {
            tokio::select! {
                biased;
                outcome = step => outcome,
                failure = departure => Err(failure),
            }
        };
        self.hold(race).await
    }

    /// Like [`Self::find_pod`], but fails for a Pod that is being deleted.
    pub async fn live_pod(&self) -> Result<Arc<PodFacts>, Failure> {
        let pod = self.find_pod().await?;
        if pod.is_deleting {
            return Err(Failure::PodIsDeleting);
        }
        Ok(pod)
    }

    /// Waits until the Pod can be read.
    pub async fn find_pod(&self) -> Result<Arc<PodFacts>, Failure> {
        loop {
            match self.context.pods.find(&self.request.pod).await {
                Ok(Found::Pod(pod)) => return Ok(pod),
                Ok(Found::NotOurs) => return Err(self.not_in_spec()),
                Ok(Found::LeftOut(why)) => return Err(Failure::Refused(left_out(why))),
                Ok(Found::Gone) => return Err(Failure::PodIsGone),
                Err(error) => {
                    self.wait_for(Notice::new(
                        Reason::KeyrailUnavailable,
                        format_args!("the node's driver cannot read the Pod: {error}"),
                    ));
                }
            }
            sleep(READ_POD_EVERY).await;
        }
    }

    /// The error for a Pod that does not declare this volume.
    pub fn not_in_spec(&self) -> Failure {
        Failure::NotInSpec(self.driver.declared_in)
    }

    /// Notes what the call waits for, and tells the Pod's owner.
    pub fn wait_for(&self, cause: Notice) {
        self.context
            .events
            .warn_of_wait(&self.request.pod, self.volume_name(), &cause);
        self.wait_silently_for(cause);
    }

    /// Notes what the call waits for, with no Event.
    pub fn wait_silently_for(&self, cause: Notice) {
        let mut waiting = self.waiting.lock();
        let counted = waiting.take().map_or_else(
            || {
                self.context
                    .metrics
                    .waiting(self.request.pod.namespace.as_str())
            },
            |(_, counted)| counted,
        );
        *waiting = Some((cause, counted));
    }

    /// `None` if the call has not had to wait.
    pub fn last_cause(&self) -> Option<Notice> {
        self.waiting.lock().as_ref().map(|(cause, _)| cause.clone())
    }

    /// Makes `notice` an Event on the Pod.
    pub fn warn(&self, notice: &Notice) {
        self.context
            .events
            .warn(&self.request.pod, self.volume_name(), notice);
    }

    /// Puts the outcome in the log, in the metrics and, if the Pod's owner has not heard of it, in
    /// an Event. A success is a label that says how the volume was filled.
    pub fn finish(self, outcome: Result<&'static str, Failure>) -> Result<(), Failure> {
        let (pod, volume, elapsed) = (
            &self.request.pod,
            self.volume_name(),
            self.started.elapsed(),
        );
        let label = match &outcome {
            Ok(how) => {
                tracing::info!(%pod, %volume, how, ?elapsed, "published");
                how
            }
            Err(failure) => {
                tracing::warn!(%pod, %volume, %failure, ?elapsed, "not published");
                if let Some(notice) = failure.notice() {
                    self.warn(notice);
                }
                failure.metric_label()
            }
        };
        self.context.metrics.finished(label, elapsed);
        outcome.map(drop)
    }
}
