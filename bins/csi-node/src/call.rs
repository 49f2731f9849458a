//! A NodePublishVolume call that is held open while its volume waits for something.
//!
//! After a failed call the kubelet pauses for up to two minutes. A held one goes on the moment its
//! cause is gone.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use keyrail_api::pod::PodFacts;
use keyrail_node::pods::Found;
use keyrail_runtime::CancellationToken;
use keyrail_volume::{Notice, ObjectName, Reason};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    context::Context, failure::Failure, metrics::Waiting, request::Request, volumes::VolumeHandle,
};

const READ_POD_EVERY: Duration = Duration::from_secs(1);

/// How a volume came to have its files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mounted {
    /// It had them already.
    Kept,
    /// Another driver wrote them.
    Adopted,
    Issued,
    /// The issuer gave a deleting Pod a short-lived certificate.
    Throwaway,
    /// csi-node signed a deleting Pod's certificate itself, as the issuer gave none in time.
    SelfSigned,
    /// A Secrets Store provider fetched them.
    Provided,
}

impl Mounted {
    fn metric_label(self) -> &'static str {
        match self {
            Self::Kept => "kept",
            Self::Adopted => "adopted",
            Self::Issued => "issued",
            Self::Throwaway => "throwaway",
            Self::SelfSigned => "self_signed",
            Self::Provided => "provided",
        }
    }
}

pub struct HeldCall {
    context: Arc<Context>,
    pub request: Arc<Request>,
    pub volume: VolumeHandle,
    /// Earlier than the kubelet's own deadline, so that its Event gives the cause rather than a
    /// timeout.
    pub deadline: Instant,
    /// Ends the wait early. A stop of the process cancels it too.
    pub cancel: CancellationToken,
    started: Instant,
    /// The volume's name in the Pod's spec, where that is not its directory's.
    name: OnceLock<ObjectName>,
    /// What the call last waited for.
    waiting: Mutex<Option<(Notice, Waiting)>>,
}

impl HeldCall {
    pub fn new(
        context: Arc<Context>,
        request: Request,
        volume: VolumeHandle,
        deadline: Instant,
    ) -> Self {
        Self {
            cancel: context.stop.child_token(),
            context,
            request: Arc::new(request),
            volume,
            deadline,
            started: Instant::now(),
            name: OnceLock::new(),
            waiting: Mutex::default(),
        }
    }

    pub fn volume_name(&self) -> &ObjectName {
        self.name.get().unwrap_or(&self.request.target.directory)
    }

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
            () = self.volume.unpublished().cancelled() => return Err(Failure::Unpublished),
            outcome = step => return outcome,
            () = sleep_until(self.deadline) => {}
            () = self.cancel.cancelled() => {}
        }
        Err(Failure::StillWaiting(
            self.waiting
                .lock()
                .take()
                .map_or_else(ended_early, |(cause, _)| cause),
        ))
    }

    /// Waits until the Pod can be read. `not_in_spec` is the error for one that has no volume of
    /// ours.
    pub async fn find_pod(&self, not_in_spec: &'static str) -> Result<Arc<PodFacts>, Failure> {
        loop {
            match self.context.pods.find(&self.request.pod).await {
                Ok(Found::Pod(pod)) => return Ok(pod),
                Ok(Found::NotOurs) => return Err(Failure::BadRequest(not_in_spec)),
                Ok(Found::LeftOut(cause)) => return Err(Failure::Refused(cause)),
                Ok(Found::Gone) => return Err(Failure::PodIsGone),
                Err(error) => {
                    self.wait_for(Notice::of(
                        Reason::Unavailable,
                        format_args!("csi-node cannot read the Pod: {error}"),
                    ));
                }
            }
            sleep(READ_POD_EVERY).await;
        }
    }

    /// Notes what the call waits for, and tells the Pod's owner.
    pub fn wait_for(&self, cause: Notice) {
        self.context
            .events
            .warn_of_wait(&self.request.pod, self.volume_name(), &cause);
        self.wait_silently_for(cause);
    }

    pub fn wait_silently_for(&self, cause: Notice) {
        let mut waiting = self.waiting.lock();
        let counted = waiting
            .take()
            .map_or_else(|| self.context.metrics.waiting(), |(_, counted)| counted);
        *waiting = Some((cause, counted));
    }

    /// `None` if the call has not had to wait.
    pub fn last_cause(&self) -> Option<Notice> {
        self.waiting.lock().as_ref().map(|(cause, _)| cause.clone())
    }

    pub fn warn(&self, notice: &Notice) {
        self.context
            .events
            .warn(&self.request.pod, self.volume_name(), notice);
    }

    /// Puts the outcome in the log, in the metrics and, if the Pod's owner has not heard of it, in
    /// an Event.
    pub fn finish(self, outcome: Result<Mounted, Failure>) -> Result<(), Failure> {
        let (pod, volume, elapsed) = (
            &self.request.pod,
            self.volume_name(),
            self.started.elapsed(),
        );
        let label = match &outcome {
            Ok(mounted) => {
                tracing::info!(%pod, %volume, how = mounted.metric_label(), ?elapsed, "published");
                mounted.metric_label()
            }
            Err(failure) => {
                tracing::warn!(%pod, %volume, %failure, ?elapsed, "not published");
                if let Some(notice) = failure.notice() {
                    self.warn(&notice);
                }
                failure.metric_label()
            }
        };
        self.context.metrics.finished(label, elapsed);
        outcome.map(drop)
    }
}

pub fn ended_early() -> Notice {
    Notice::of(
        Reason::Unavailable,
        "csi-node had to end the call early: the kubelet calls again",
    )
}
