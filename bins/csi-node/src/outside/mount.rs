//! NodePublishVolume for an outside store: a live Pod waits for its files and Secrets, and a deleting one for nothing.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_api::{
    pod::PodFacts,
    store::{CLASS_ATTRIBUTE, Class},
};
use keyrail_bus::{TraceId, UNAVAILABLE};
use keyrail_kube::Key;
use keyrail_runtime::CancellationToken;
use keyrail_volume::{Notice, ObjectName};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    Handover, Outside,
    provider::{FAILED, Fetched, SILENT},
    upkeep,
};
use crate::{
    failure::Failure,
    metrics::Waiting,
    pods::Found,
    store::{Condition, Fetch, Record, Slot},
};

const ASK_EVERY: Duration = Duration::from_secs(1);
/// A store may charge for each call, or lock an account that keeps failing.
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
const SLOW: Duration = Duration::from_secs(5);
const NOT_IN_SPEC: Failure =
    Failure::BadRequest("the volume is not in the Pod's own spec: ask for it under volumes[].csi");

impl Outside {
    /// Ends by `deadline`, so that the kubelet's own Event gives the cause rather than a timeout.
    pub async fn publish(
        self: &Arc<Self>,
        handover: Handover,
        deadline: Instant,
    ) -> Result<(), Failure> {
        let (slot, hung_up) = (
            self.store.slot(&handover.request.target),
            self.node.stop.child_token(),
        );
        let _on_hang_up = hung_up.clone().drop_guard();
        let call = Call {
            outside: self.clone(),
            handover: Arc::new(handover),
            slot,
            deadline,
            hung_up,
            waiting: Mutex::default(),
        };
        // A task of its own, which clears up also when the kubelet hangs up.
        let answer = tokio::spawn(TraceId::carry(call.answer()));
        answer
            .await
            .unwrap_or_else(|_| Err(Failure::StillWaiting(ended_early())))
    }
}

fn ended_early() -> Notice {
    Notice::new(
        UNAVAILABLE,
        "csi-node had to end the call early: the kubelet calls again",
    )
}

struct Call {
    outside: Arc<Outside>,
    handover: Arc<Handover>,
    slot: Slot,
    deadline: Instant,
    hung_up: CancellationToken,
    /// What the call last waited for.
    waiting: Mutex<Option<(Notice, Waiting)>>,
}

impl Call {
    async fn answer(self) -> Result<(), Failure> {
        let (started, outcome) = (Instant::now(), self.run().await);
        let (pod, volume) = (&self.handover.request.pod, self.volume());
        match &outcome {
            Ok(how) => {
                upkeep::hand_over(&self.outside, &self.slot, self.handover.clone());
                // The kubelet repeats its call every minute or so, which is no news.
                if *how == "kept" {
                    return Ok(());
                }
                tracing::info!(%pod, %volume, how, elapsed = ?started.elapsed(), "published");
            }
            Err(failure) => {
                tracing::warn!(%pod, %volume, %failure, elapsed = ?started.elapsed(), "not published");
                failure.notice().inspect(|notice| self.tell(notice));
            }
        }
        self.outside.node.metrics.finished(
            outcome
                .as_ref()
                .copied()
                .unwrap_or_else(Failure::metric_label),
            started,
        );
        outcome.map(drop)
    }

    async fn run(&self) -> Result<&'static str, Failure> {
        if self.slot.condition().await? == Condition::Complete {
            return Ok("kept");
        }
        let record = Record::new(&self.handover.request, self.volume());
        if !self.handover.is_read_only {
            let fault = "the volume is not read-only: set `readOnly: true` beside its `driver`";
            return Err(Failure::BadOptions(Notice::new("InvalidOption", fault)));
        }
        if self.slot.adopt_provided(record.clone()).await? {
            return Ok("adopted");
        }
        let outcome = async {
            let _turn = self
                .held(async { Ok(self.slot.turn_to_fetch().await) })
                .await?;
            let filled = self.held(self.fill(record)).await;
            if filled.is_err() {
                self.slot.give_up().await;
            }
            filled
        };
        match outcome.await {
            // Its containers may be running on what is left.
            Err(Failure::PodIsDeleting) if self.slot.has_content().await? => Ok("kept"),
            outcome => outcome,
        }
    }

    /// Runs a step for as long as the call may be held, and the Pod is there to use the volume.
    async fn held<T>(&self, step: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let pods = &self.outside.node.pods;
        let departure = async {
            loop {
                let changes = pods.changes();
                if let Err(failure) = self.live_pod().await {
                    return failure;
                }
                pods.until_departure(&self.handover.request.pod, changes)
                    .await;
            }
        };
        tokio::select! {
            biased;
            () = self.slot.unpublished().cancelled() => return Err(Failure::Unpublished),
            outcome = step => return outcome,
            failure = departure => return Err(failure),
            () = sleep_until(self.deadline) => {}
            () = self.hung_up.cancelled() => {}
        }
        Err(Failure::StillWaiting(
            self.waiting
                .lock()
                .take()
                .map_or_else(ended_early, |(cause, _)| cause),
        ))
    }

    async fn live_pod(&self) -> Result<Arc<PodFacts>, Failure> {
        loop {
            match self
                .outside
                .node
                .pods
                .find(&self.handover.request.pod)
                .await
            {
                Ok(Found::Pod(pod)) if pod.is_deleting => return Err(Failure::PodIsDeleting),
                Ok(Found::Pod(pod)) => return Ok(pod),
                Ok(Found::NotOurs) => return Err(NOT_IN_SPEC),
                Ok(Found::Gone) => return Err(Failure::PodIsGone),
                Err(error) => self.wait_for(Notice::new(
                    UNAVAILABLE,
                    format_args!("csi-node cannot read the Pod: {error}"),
                )),
            }
            sleep(ASK_EVERY).await;
        }
    }

    async fn fill(&self, mut record: Record) -> Result<&'static str, Failure> {
        // The call that had the turn before this one may have done it.
        if self.slot.condition().await? == Condition::Complete {
            return Ok("kept");
        }
        let pod = self.live_pod().await?;
        let volume = pod
            .outside
            .iter()
            .flat_map(|it| &it.volumes)
            .find(|it| it.name == *self.volume())
            .ok_or(NOT_IN_SPEC)?;
        let name = volume.class.as_ref().ok_or_else(|| {
            let fix =
                format_args!("set volumeAttributes.{CLASS_ATTRIBUTE} to the name of a class in the Pod's namespace");
            Failure::BadOptions(Notice::new("InvalidOption", fix))
        })?;
        let (class, fetched) = self.obtain(name, &record).await;
        let private = fetched
            .files
            .iter()
            .find(|(_, file)| file.mode & 0o004 == 0);
        if let Some((container, (file, _))) = volume.locked_out_container.as_ref().zip(private) {
            let fix =
                "set securityContext.fsGroup on the Pod, and give the file a mode such as 0440";
            let cause = format!("container {container} is not root, and cannot read {file}: {fix}");
            self.tell(&Notice::new("UnreadableFiles", cause));
        }
        let asked = upkeep::asked(&pod, &class);
        record.fetch = Some(Fetch {
            at: Timestamp::now(),
            asked,
            objects: fetched.objects,
            ..Fetch::default()
        });
        record.waited_until = self.waiting.lock().is_some().then(Timestamp::now);
        self.slot
            .provide(record, fetched.files, fetched.wants_links)
            .await?;
        Ok("provided")
    }

    /// Returns once the files are fetched and their Secrets written, so that a container's `env` finds those.
    async fn obtain(&self, name: &ObjectName, record: &Record) -> (Arc<Class>, Fetched) {
        let (outside, key) = (&self.outside, Key::new(&record.pod.namespace, name));
        let (mut kept, mut backoff) = (None::<(String, Fetched)>, ASK_EVERY);
        loop {
            let mut changes = outside.classes.changes();
            let attempt = async {
                let class = outside.class(&record.pod.namespace, name)?;
                class.warnings.iter().for_each(|warning| self.tell(warning));
                // The store is not asked again while only the Secrets are missing.
                let fetched = match kept.take().filter(|(version, _)| *version == class.version) {
                    Some((_, fetched)) => fetched,
                    None => self.fetch(&class, record).await?,
                };
                match outside
                    .sync_secrets(record, &class, &fetched.files, |_| true)
                    .await
                {
                    Ok(_) => Ok((class, fetched)),
                    Err(cause) => {
                        kept = Some((class.version.clone(), fetched));
                        Err(cause)
                    }
                }
            };
            let cause = match attempt.await {
                Ok(obtained) => return obtained,
                Err(cause) => cause,
            };
            let pause = if cause.reason == FAILED {
                backoff
            } else {
                ASK_EVERY
            };
            backoff = LONGEST_PAUSE.min(pause * 2);
            self.wait_for(cause);
            let _ = timeout(pause, changes.of(&key)).await;
        }
    }

    async fn fetch(&self, class: &Class, record: &Record) -> Result<Fetched, Notice> {
        let providers = &self.outside.providers;
        let say_if_slow = async {
            sleep(SLOW.min(self.deadline.duration_since(Instant::now()) / 2)).await;
            // The provider's own error from an earlier try says more.
            if self
                .waiting
                .lock()
                .as_ref()
                .is_none_or(|(cause, _)| cause.reason != FAILED)
            {
                let what = "has not answered yet: check its log, and its way to the store";
                self.wait_for(providers.notice(SILENT, &class.provider, what));
            }
            std::future::pending().await
        };
        tokio::select! {
            fetched = providers.fetch(class, &self.handover, &self.slot, record) => fetched,
            never = say_if_slow => never,
        }
    }

    fn wait_for(&self, cause: Notice) {
        let (node, mut waiting) = (&self.outside.node, self.waiting.lock());
        let before = waiting.take();
        // Stores put request ids into their errors, which must not make an Event of each try.
        let without_ids = |notice: &Notice| {
            let words = notice
                .message
                .split_whitespace()
                .filter(|word| !word.contains(|c: char| c.is_ascii_digit()));
            words.collect::<String>()
        };
        if before
            .as_ref()
            .is_none_or(|(said, _)| without_ids(said) != without_ids(&cause))
        {
            node.events
                .tell_wait(&self.handover.request.pod, self.volume(), &cause);
        }
        *waiting = Some((
            cause,
            before.map_or_else(|| node.metrics.waiting(), |(_, counted)| counted),
        ));
    }

    fn tell(&self, notice: &Notice) {
        self.outside
            .node
            .events
            .tell(&self.handover.request.pod, self.volume(), notice);
    }

    fn volume(&self) -> &ObjectName {
        &self.handover.request.target.directory
    }
}
