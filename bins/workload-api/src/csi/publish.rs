//! NodePublishVolume. A live Pod waits until it has an identity, and a deleting one waits for
//! nothing.

use std::{sync::Arc, time::Duration};

use keyrail_api::pod::PodFacts;
use keyrail_csi::NodePublishVolumeRequest;
use keyrail_node::{
    call,
    kubelet::{ForeignTarget, Target},
    pods::Found,
};
use keyrail_volume::{Notice, PodId, Reason};
use tokio::time::{Instant, sleep, sleep_until};
use tonic::{Code, Request, Status};

use super::Driver;
use crate::volumes::Volume;

const READ_POD_EVERY: Duration = Duration::from_secs(1);
const NOT_IN_SPEC: &str = "the volume is not in the Pod's own spec: ask for it under volumes[].csi";

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("{0}")]
    BadRequest(&'static str),
    #[error(transparent)]
    ForeignTarget(#[from] ForeignTarget),
    #[error("{0}")]
    Refused(Notice),
    /// The call had to end before what it waited for came.
    #[error("{0}")]
    StillWaiting(Notice),
    #[error("the Pod is being deleted, or is gone")]
    PodIsGone,
}

impl Failure {
    /// Its label in the metric, and a code that the kubelet takes as final. After `UNAVAILABLE`
    /// and its like, the kubelet would keep a deleted Pod until the next call ends.
    fn label_and_code(&self) -> (&'static str, Code) {
        match self {
            Self::BadRequest(_) | Self::ForeignTarget(_) => ("invalid", Code::InvalidArgument),
            Self::Refused(_) => ("refused", Code::FailedPrecondition),
            Self::StillWaiting(_) => ("still_waiting", Code::FailedPrecondition),
            Self::PodIsGone => ("gone", Code::NotFound),
        }
    }
}

/// A call that is held open. After a failed one, the kubelet would pause for up to two minutes.
struct HeldCall<'a> {
    driver: &'a Driver,
    pod: PodId,
    target: Target,
    waiting_for: Option<Notice>,
}

impl Driver {
    pub(super) async fn publish(
        &self,
        call: Request<NodePublishVolumeRequest>,
    ) -> Result<(), Status> {
        let started = Instant::now();
        let outcome = match HeldCall::new(self, call.get_ref()) {
            Ok(held) => held.finish(call::deadline(&call)).await,
            Err(failure) => Err(failure),
        };
        let (label, code) = outcome
            .as_ref()
            .err()
            .map_or(("served", Code::Ok), Failure::label_and_code);
        let mounts = &self.context.metrics.mounts;
        mounts
            .get_or_create(&[("outcome", label)])
            .observe(started.elapsed().as_secs_f64());
        outcome.map_err(|failure| {
            tracing::warn!(path = call.get_ref().target_path, %failure, "not published");
            Status::new(code, failure.to_string())
        })
    }
}

impl<'a> HeldCall<'a> {
    fn new(driver: &'a Driver, call: &NodePublishVolumeRequest) -> Result<Self, Failure> {
        let target = driver.volumes.kubelet.target(&call.target_path)?;
        let pod = call::pod(call).ok_or(Failure::BadRequest(
            "the call names no Pod: set podInfoOnMount in the CSIDriver",
        ))?;
        if pod.uid != target.pod {
            return Err(Failure::BadRequest(
                "the target is in the directory of another Pod than the call names",
            ));
        }
        Ok(Self {
            driver,
            pod,
            target,
            waiting_for: None,
        })
    }

    async fn finish(mut self, deadline: Instant) -> Result<(), Failure> {
        let outcome = self.hold(deadline).await;
        let (pod, volume) = (&self.pod, &self.target.directory);
        match &outcome {
            Ok(()) => tracing::info!(%pod, %volume, "published"),
            Err(Failure::Refused(cause)) => self.warn(cause),
            Err(_) => {}
        }
        outcome
    }

    async fn hold(&mut self, deadline: Instant) -> Result<(), Failure> {
        let Driver { context, volumes } = self.driver;
        let admitted = context.node_limits.admit_call(&self.pod.namespace);
        let _reservation = admitted.map_err(Failure::Refused)?;
        let (pod, changes) = (self.pod.clone(), context.pods.changes());
        let waited = tokio::select! {
            biased;
            waited = self.wait() => Some(waited),
            () = context.pods.until_departure(&pod, changes) => Some(Err(Failure::PodIsGone)),
            () = sleep_until(deadline) => None,
            () = context.stop.cancelled() => None,
        };
        let volume = match waited {
            Some(Ok(volume)) => volume,
            // The kubelet calls again after its own restart, and the Pod may still be draining.
            Some(Err(Failure::PodIsGone)) if volumes.is_served(&self.target) => return Ok(()),
            Some(Err(failure)) => return Err(failure),
            None => {
                let early = || {
                    Notice::of(
                        Reason::Unavailable,
                        "workload-api had to end the call early: the kubelet calls again",
                    )
                };
                return Err(Failure::StillWaiting(
                    self.waiting_for.take().unwrap_or_else(early),
                ));
            }
        };
        let (volumes, target) = (volumes.clone(), self.target.clone());
        let failed = |cause: String| Failure::Refused(Notice::new("WriteFailed", cause));
        tokio::task::spawn_blocking(move || volumes.publish(&target, volume))
            .await
            .map_err(|error| failed(error.to_string()))?
            .map_err(|error| failed(error.to_string()))
    }

    /// The volume, once it has an SVID.
    async fn wait(&mut self) -> Result<Arc<Volume>, Failure> {
        let pod = self.find_pod().await?;
        if pod.is_deleting {
            return Err(Failure::PodIsGone);
        }
        let socket = pod
            .socket(&self.target.directory)
            .ok_or(Failure::BadRequest(NOT_IN_SPEC))?;
        socket.warnings().for_each(|warning| self.warn(&warning));
        socket.class.clone().map_err(Failure::Refused)?;

        let volume = self.driver.volumes.get_or_start(&self.pod, &self.target);
        let mut changes = volume.identity.state.subscribe();
        loop {
            let state = changes.borrow_and_update().clone();
            match (state.svid, state.failure) {
                (Some(_), _) => return Ok(volume),
                (None, Some(failure)) if failure.is_final => {
                    return Err(Failure::Refused(failure.cause));
                }
                (None, Some(failure)) => self.wait_for(failure.cause),
                (None, None) => {}
            }
            // The sender is in the volume that we hold.
            let _ = changes.changed().await;
        }
    }

    async fn find_pod(&mut self) -> Result<Arc<PodFacts>, Failure> {
        loop {
            match self.driver.context.pods.find(&self.pod).await {
                Ok(Found::Pod(pod)) => return Ok(pod),
                Ok(Found::NotOurs) => return Err(Failure::BadRequest(NOT_IN_SPEC)),
                Ok(Found::LeftOut(cause)) => return Err(Failure::Refused(cause)),
                Ok(Found::Gone) => return Err(Failure::PodIsGone),
                Err(error) => {
                    let cause = format_args!("workload-api cannot read the Pod: {error}");
                    self.wait_for(Notice::of(Reason::Unavailable, cause));
                }
            }
            sleep(READ_POD_EVERY).await;
        }
    }

    fn wait_for(&mut self, cause: Notice) {
        let events = &self.driver.context.events;
        events.warn_of_wait(&self.pod, &self.target.directory, &cause);
        self.waiting_for = Some(cause);
    }

    fn warn(&self, notice: &Notice) {
        let events = &self.driver.context.events;
        events.warn(&self.pod, &self.target.directory, notice);
    }
}
