//! NodePublishVolume: a live Pod waits for all that it asked for, and a deleting one waits for nothing.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_api::pod::{PodFacts, PodVolume};
use keyrail_bus::{Notifications, UNAVAILABLE};
use keyrail_runtime::CancellationToken;
use keyrail_volume::{
    Notice, ObjectName,
    options::{Format, Options, Renewal},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::{
    content::Material,
    events::Events,
    failure::Failure,
    head_start::HeadStart,
    metrics::{MountMetrics, Waiting},
    pods::{Found, Pods},
    request::{NOT_IN_SPEC, Request},
    source::{NotServed, Order, Source},
    store::{Condition, Filled, Record, Slot, Store},
};

const ASK_EVERY: Duration = Duration::from_secs(1);
/// The kubelet may see a deletion later than we do. Answered at once, it could start the containers.
const KUBELET_LAG: Duration = Duration::from_millis(200);
const THROWAWAY_PATIENCE: Duration = Duration::from_millis(600);

pub struct Publisher {
    pub pods: Pods,
    pub source: Arc<Source>,
    pub head_start: HeadStart,
    pub store: Arc<Store>,
    pub events: Events,
    pub metrics: MountMetrics,
    pub stop: CancellationToken,
}

impl Publisher {
    /// Ends by `deadline`, so that the kubelet's own Event gives the cause rather than a timeout.
    pub async fn publish(&self, request: Request, deadline: Instant) -> Result<(), Failure> {
        let started = Instant::now();
        let slot = self.store.slot(&request.target);
        let mut call = Call {
            publisher: self,
            slot,
            request,
            deadline,
            volume: None,
            waiting: Mutex::default(),
        };
        let outcome = call.run().await;
        let (pod, volume) = (&call.request.pod, call.volume_name());
        match &outcome {
            Ok(how) => {
                tracing::info!(%pod, %volume, how, elapsed = ?started.elapsed(), "published")
            }
            Err(failure) => {
                tracing::warn!(%pod, %volume, %failure, elapsed = ?started.elapsed(), "not published");
                failure.notice().inspect(|notice| call.tell(notice));
            }
        }
        self.metrics.finished(
            outcome
                .as_ref()
                .copied()
                .unwrap_or_else(Failure::metric_label),
            started,
        );
        outcome.map(drop)
    }
}

struct Call<'a> {
    publisher: &'a Publisher,
    request: Request,
    slot: Slot,
    deadline: Instant,
    volume: Option<ObjectName>,
    /// What the call last waited for.
    waiting: Mutex<Option<(Notice, Waiting)>>,
}

enum Obtained {
    Real(Box<Material>),
    PodIsDeleting,
}

impl Call<'_> {
    /// Success says how the volume came to be, for the log and the metrics.
    async fn run(&mut self) -> Result<&'static str, Failure> {
        let condition = self.slot.condition().await?;
        if condition == Condition::Complete {
            return Ok("kept");
        }
        let pod = self
            .publisher
            .metrics
            .phase("pod", self.held(self.find_pod()))
            .await?;
        let volume = self.request.volume_in(&pod)?;
        self.volume = Some(volume.name.clone());
        volume
            .options
            .misspellings()
            .chain(lockout(volume))
            .for_each(|warning| self.tell(&warning));
        let options = pod
            .options(volume)
            .map_err(|faults| Failure::BadOptions(faults.into()))?;
        let mut record = Record::new(&self.request, &volume.name);
        let usual_names = options
            .output
            .file_names(options.output.format.unwrap_or(Format::TlsPem));
        if condition == Condition::Unrecorded
            && self.slot.adopt(record.clone(), usual_names).await?
        {
            return Ok("adopted");
        }

        let (material, how) = match self
            .publisher
            .metrics
            .phase("content", self.held(self.obtain(&pod, volume, &options)))
            .await?
        {
            Obtained::Real(material) => (*material, "issued"),
            // Its containers may be running, and what is left of their files is better than a throwaway.
            Obtained::PodIsDeleting if self.slot.has_content().await? => return Ok("kept"),
            Obtained::PodIsDeleting => self.throwaway(volume, &options).await?,
        };
        let filling = material
            .render(&options, &mut record)
            .map_err(Failure::Refused)?;
        // Some backends' file names are known only now.
        let names = filling.files.iter().map(|file| file.name.clone()).collect();
        if condition == Condition::Unrecorded
            && self
                .slot
                .adopt(Record::new(&self.request, &volume.name), names)
                .await?
        {
            return Ok("adopted");
        }
        // The layout of a volume in use cannot change under its readers.
        let in_use = self
            .publisher
            .store
            .record(&self.request.target)
            .filter(|_| condition == Condition::Damaged);
        record.renewal = in_use.map_or(material.content.renewal, |in_use| in_use.renewal);
        record.waited_until = self.waiting.lock().is_some().then(Timestamp::now);
        material
            .content
            .warnings
            .iter()
            .for_each(|warning| self.tell(warning));
        match self
            .publisher
            .metrics
            .phase("write", self.slot.publish(record, filling))
            .await
        {
            Ok(Filled::Done { overwritten }) => {
                overwritten
                    .iter()
                    .for_each(|name| self.tell(&crate::renewal::overwritten(name)));
                Ok(how)
            }
            Ok(Filled::Unpublished) => Err(Failure::Unpublished),
            // The kubelet does not wait for a first call before it removes a deleted Pod's directory.
            Err(error) if error.is_not_found() && how != "issued" => Err(Failure::PodIsGone),
            Err(error) => Err(error.into()),
        }
    }

    /// Runs a step that may wait, for as long as the call may be held.
    async fn held<T>(&self, step: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        tokio::select! {
            biased;
            outcome = step => return outcome,
            () = self.slot.unpublished().cancelled() => return Err(Failure::Unpublished),
            () = sleep_until(self.deadline) => {}
            () = self.publisher.stop.cancelled() => {}
        }
        let unfinished = || {
            Notice::new(
                UNAVAILABLE,
                "csi-node had to end the call early: the kubelet calls again",
            )
        };
        Err(Failure::StillWaiting(
            self.waiting
                .lock()
                .take()
                .map_or_else(unfinished, |(cause, _)| cause),
        ))
    }

    async fn find_pod(&self) -> Result<Arc<PodFacts>, Failure> {
        loop {
            match self.publisher.pods.find(&self.request.pod).await {
                Ok(Found::Pod(pod)) => return Ok(pod),
                Ok(Found::NotOurs) => return Err(NOT_IN_SPEC),
                Ok(Found::Gone) => return Err(Failure::PodIsGone),
                Err(error) => {
                    self.wait_for(Notice::new(
                        UNAVAILABLE,
                        format_args!("csi-node cannot read the Pod: {error}"),
                    ));
                }
            }
            sleep(ASK_EVERY).await;
        }
    }

    /// Waits for the real material, in a race with the Pod's deletion.
    async fn obtain(
        &self,
        pod: &PodFacts,
        volume: &PodVolume,
        options: &Options,
    ) -> Result<Obtained, Failure> {
        let pods = &self.publisher.pods;
        let mut order = Order::new(&pod.id, &volume.name, options);
        loop {
            let changes = pods.changes();
            let now = if pod.is_deleting {
                None
            } else {
                Some(self.find_pod().await?)
            };
            let Some(now) = now.filter(|now| !now.is_deleting) else {
                return Ok(Obtained::PodIsDeleting);
            };
            tokio::select! {
                obtained = self.ask_until_served(&now, &mut order) => return obtained,
                () = pods.until_departure(&pod.id, changes) => {}
            }
        }
    }

    async fn ask_until_served(
        &self,
        pod: &PodFacts,
        order: &mut Order<'_>,
    ) -> Result<Obtained, Failure> {
        if let Some(material) = self.publisher.head_start.take(pod, order).await {
            return Ok(Obtained::Real(Box::new(material)));
        }
        let source = &self.publisher.source;
        let mut news = None;
        loop {
            // Before the question, so that no news falls between the answer and the wait.
            if news.is_none() {
                news = source.news(order).await;
            }
            match source.for_live_pod(order).await {
                Ok(material) => return Ok(Obtained::Real(Box::new(material))),
                Err(NotServed::PodIsDeleting) => return Ok(Obtained::PodIsDeleting),
                Err(NotServed::Refused(cause)) => return Err(Failure::Refused(cause)),
                Err(NotServed::Waiting(cause)) => self.wait_for(cause),
            }
            let _ = timeout(order.pace.pause(), next(&mut news)).await;
        }
    }

    async fn throwaway(
        &self,
        volume: &PodVolume,
        options: &Options,
    ) -> Result<(Material, &'static str), Failure> {
        let (source, mut order) = (
            &self.publisher.source,
            Order::new(&self.request.pod, &volume.name, options),
        );
        if let (Ok(Ok(material)), ()) = tokio::join!(
            timeout(THROWAWAY_PATIENCE, source.for_deleting_pod(&mut order)),
            sleep(KUBELET_LAG)
        ) {
            return Ok((material, "throwaway"));
        }
        if options.output.format == Some(Format::Kerberos) || source.gives_files(&options.class) {
            return Err(Failure::PodIsDeleting);
        }
        let signed = Material::self_signed(
            options,
            options
                .renewal
                .unwrap_or(Renewal::by_default(volume.is_inline)),
            Timestamp::now(),
        );
        Ok((
            signed.map_err(|error| Failure::Refused(Notice::new("KeyFailed", error)))?,
            "self_signed",
        ))
    }

    fn wait_for(&self, cause: Notice) {
        self.publisher
            .events
            .tell_wait(&self.request.pod, self.volume_name(), &cause);
        let mut waiting = self.waiting.lock();
        let counted = waiting
            .take()
            .map_or_else(|| self.publisher.metrics.waiting(), |(_, counted)| counted);
        *waiting = Some((cause, counted));
    }

    fn tell(&self, notice: &Notice) {
        self.publisher
            .events
            .tell(&self.request.pod, self.volume_name(), notice);
    }

    fn volume_name(&self) -> &ObjectName {
        self.volume
            .as_ref()
            .unwrap_or(&self.request.target.directory)
    }
}

pub async fn next(news: &mut Option<Notifications>) {
    match news {
        Some(news) => news.next().await,
        None => std::future::pending().await,
    }
}

fn lockout(volume: &PodVolume) -> Option<Notice> {
    let container = volume.locked_out_container.as_ref()?;
    let fix = "set securityContext.fsGroup on the Pod";
    Some(Notice::new(
        "UnreadableFiles",
        format_args!("container {container} is not root, and cannot read the files: {fix}"),
    ))
}
