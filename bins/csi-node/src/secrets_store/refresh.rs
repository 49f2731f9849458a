//! The task that refreshes one volume from its store, and keeps its Secrets and status in step.
//!
//! Only the kubelet has the Pod's credentials. So this starts with a call of the kubelet, also
//! after a restart, and uses those of its latest call.

use std::{sync::Arc, time::Duration};

use futures::future::OptionFuture;
use jiff::Timestamp;
use keyrail_api::{
    pod::PodFacts,
    secrets_store::{Class, Rotation},
};
use keyrail_bus::Retries;
use keyrail_kube::{Key, event::REPEAT_AFTER};
use keyrail_messages::secrets_store::Part;
use keyrail_node::{driver::Request, events::Events, pods};
use keyrail_runtime::{Backoff, clock};
use keyrail_volume::{Notice, Reason};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::{restart, state::SecretsStore};
use crate::volumes::{Fetch, Record, VolumeError, VolumeHandle};

const LONGEST_SLEEP: Duration = Duration::from_secs(60);
const RETRY: Backoff = Backoff {
    first: Duration::from_secs(1),
    longest: Duration::from_secs(60),
};
const RETRY_READ_AFTER: Duration = Duration::from_secs(5);

/// The refresh annotations of the Pod and of the class.
type Asked = [Option<String>; 2];

pub fn asked(pod: &PodFacts, class: &Class) -> Asked {
    [
        pod.outside
            .as_ref()
            .and_then(|consumer| consumer.refresh.clone()),
        class.refresh.clone(),
    ]
}

/// How long until the volume is to be fetched again, if ever.
fn time_left(last: &Fetch, asked: &Asked, rotation: Rotation, now: Timestamp) -> Option<Duration> {
    let is_asked = asked
        .iter()
        .zip(&last.asked)
        .any(|(now, then)| now.is_some() && now != then);
    match rotation {
        _ if is_asked => Some(Duration::ZERO),
        Rotation::Never => None,
        // Unsigned, so that a clock that was set back does not hold rotation up.
        Rotation::Every(interval) => {
            Some(interval.saturating_sub(now.duration_since(last.at).unsigned_abs()))
        }
    }
}

/// The restart time that the volume should have, unless it has that or an earlier one.
fn earlier_restart(record: &Record, pod: &PodFacts, last: &Fetch) -> Option<Timestamp> {
    // No restart before the Secrets are synced, since the new Pod would wait for them.
    let swap = record.swap.as_ref().filter(|_| !last.is_unsynced)?;
    let restarts = pod.store_options(&record.volume).ok()?.restarts;
    let time = restart::time(pod.created_at, swap.at, last.is_settled);
    (restarts && record.times.restart_at.is_none_or(|set| time < set)).then_some(time)
}

/// Gives the volume's task the newest credentials, and starts it if need be.
pub fn start_or_update(driver: &Arc<SecretsStore>, volume: &VolumeHandle, call: Arc<Request>) {
    let (target, mut all) = (call.target.clone(), driver.latest_calls.lock());
    if all
        .get(&target)
        .is_some_and(|task| task.send(call.clone()).is_ok())
    {
        return;
    }
    let (sender, latest_calls) = watch::channel(call);
    all.insert(target, sender);
    let (driver, volume) = (driver.clone(), volume.clone());
    tokio::spawn(async move {
        let (refresh, sync) = (Schedule::new(), Schedule::new());
        let task = Task {
            driver: &driver,
            volume: &volume,
            latest_calls,
            refresh,
            sync,
            seen: None,
        };
        volume.unpublished().run_until_cancelled(task.run()).await;
        driver
            .latest_calls
            .lock()
            .retain(|_, task| !task.is_closed());
    });
}

/// The backoff of a refresh or a sync: when it may next be tried.
struct Schedule {
    not_before: Instant,
    failures: u32,
    has_warned: bool,
}

impl Schedule {
    fn new() -> Self {
        Self {
            not_before: Instant::now(),
            failures: 0,
            has_warned: false,
        }
    }

    fn left(&self) -> Duration {
        self.not_before.duration_since(Instant::now())
    }

    fn fail(&mut self) {
        self.failures = self.failures.saturating_add(1);
        self.not_before = Instant::now() + RETRY.jittered(self.failures, fastrand::f64());
    }

    /// A new failure is told at once. After that, new words are no news: a provider's errors often
    /// hold a request id.
    fn warn(&mut self, events: &Events, record: &Record, notice: &Notice) {
        let pause = match std::mem::replace(&mut self.has_warned, true) {
            true => REPEAT_AFTER,
            false => Duration::ZERO,
        };
        events.warn_of_lasting(pause, &record.pod, &record.volume, notice);
    }
}

struct Task<'a> {
    driver: &'a SecretsStore,
    volume: &'a VolumeHandle,
    latest_calls: watch::Receiver<Arc<Request>>,
    refresh: Schedule,
    sync: Schedule,
    /// The class's version and the refresh annotations, as of the last step.
    seen: Option<(String, Asked)>,
}

impl Task<'_> {
    async fn run(mut self) {
        let (driver, target) = (self.driver, self.latest_calls.borrow().target.clone());
        while self
            .volume
            .forget_if_gone()
            .await
            .is_ok_and(|is_gone| !is_gone)
        {
            let Some(record) = driver.volumes.record(&target) else {
                return;
            };
            let (mut pod_changes, mut class_changes) =
                (driver.context.pods.changes(), driver.classes.changes());
            let pod = driver
                .context
                .pods
                .cached(&record.pod)
                .filter(|pod| !pod.is_deleting && !pod.is_finished);
            let name = pod
                .as_ref()
                .and_then(|pod| pod.outside.as_ref()?.class_of(&record.volume));
            let class = OptionFuture::from(
                name.map(|name| driver.classes.get(&record.pod.namespace, name)),
            )
            .await;
            let pause = match pod.as_ref().zip(class) {
                Some((pod, Ok(class))) => self.step(&record, pod, &class).await,
                Some((_, Err(cause))) if !cause.is(Reason::KeyrailUnavailable) => {
                    self.report_failure(&record, &cause);
                    LONGEST_SLEEP
                }
                Some(_) => RETRY_READ_AFTER,
                None => LONGEST_SLEEP,
            };
            let pod_key = pods::key(&record.pod);
            let class_key = Key::new(&record.pod.namespace, name.map_or("", |name| name.as_str()));
            tokio::select! {
                () = sleep(pause.min(LONGEST_SLEEP)) => {}
                () = pod_changes.of(&pod_key) => {}
                () = class_changes.of(&class_key) => {}
                updated = self.latest_calls.changed() => if updated.is_err() { return },
            }
        }
    }

    /// Does the next thing that is due, and says how long until another may be.
    async fn step(&mut self, record: &Record, pod: &PodFacts, class: &Class) -> Duration {
        let now = (class.version.clone(), asked(pod, class));
        if self.seen.as_ref() != Some(&now) {
            (self.refresh, self.sync, self.seen) =
                (Schedule::new(), Schedule::new(), Some(now.clone()));
        }
        class
            .warnings
            .iter()
            .for_each(|warning| self.warn(record, warning));
        let (last, rotation) = (
            record.fetch.clone().unwrap_or_default(),
            class.rotation.unwrap_or(self.driver.rotation),
        );
        let left = if record.is_whole() {
            time_left(&last, &now.1, rotation, clock::now())
        } else {
            Some(Duration::ZERO)
        };
        let until_refresh = left.map_or(Duration::MAX, |left| left.max(self.refresh.left()));
        // The Secrets come first, so that a provider that hangs does not hold them up.
        if self.sync.left().is_zero() && record.is_whole() {
            self.sync_objects(record, class, last).await;
        } else if let Some(time) = earlier_restart(record, pod, &last) {
            let note = move |record: &mut Record| record.times.restart_at = Some(time);
            if let Err(error) = self.volume.amend(note).await {
                self.report_failure(record, &error.notice());
                return RETRY_READ_AFTER;
            }
        } else if until_refresh.is_zero() {
            // Whoever asks for a refresh also wants the Secrets put right, whether or not the
            // files change.
            let is_unsynced = last.is_unsynced || last.asked != now.1;
            self.refresh_files(
                record,
                class,
                Fetch {
                    is_settled: last.is_settled || last.asked != now.1,
                    asked: now.1,
                    is_unsynced,
                    ..last
                },
            )
            .await;
        } else {
            return if record.is_whole() {
                until_refresh.min(self.sync.left())
            } else {
                until_refresh
            };
        }
        Duration::ZERO
    }

    async fn refresh_files(&mut self, record: &Record, class: &Class, last: Fetch) {
        let _lock = self.volume.lock_for_fetch().await;
        let _permit = self.driver.provider_permit(class, record).await;
        let call = self.latest_calls.borrow().clone();
        let refreshed = async {
            let fetched = self.driver.fetch(class, &call, self.volume, record).await?;
            let needs_sync = fetched.objects != last.objects || last.is_unsynced;
            let mut record = record.clone();
            record.fetch = Some(Fetch {
                at: clock::now(),
                objects: fetched.objects,
                ..last
            });
            let provided = self
                .volume
                .provide(record, fetched.files, fetched.wants_links);
            Ok(provided.await.map_err(write_failed)? || needs_sync)
        };
        let outcome = match refreshed.await {
            Ok(false) => {
                self.refresh = Schedule::new();
                "unchanged"
            }
            Ok(true) => {
                tracing::info!(pod = %record.pod, volume = %record.volume, "refreshed");
                (self.refresh, self.sync) = (Schedule::new(), Schedule::new());
                "changed"
            }
            Err(cause) => {
                self.volume.clean_up_failed_fetch().await;
                self.refresh.fail();
                self.report_failure(record, &cause);
                "failed"
            }
        };
        self.driver
            .refreshes
            .get_or_create(&[("outcome", outcome)])
            .inc();
    }

    async fn sync_objects(&mut self, record: &Record, class: &Class, last: Fetch) {
        let synced = async {
            // The schedule backs off by itself.
            let (mut owed, retries) = (Vec::new(), &mut Retries::default());
            if !class.secrets.is_empty() {
                let files = self.volume.read_provided().await.map_err(write_failed)?;
                owed = self
                    .driver
                    .sync_secrets(
                        record,
                        class,
                        &files,
                        |name| last.is_unsynced || last.owed.contains(name),
                        retries,
                    )
                    .await?;
            }
            if last.is_unsynced || owed != last.owed {
                let note = |record: &mut Record| {
                    record.fetch = Some(Fetch {
                        is_unsynced: false,
                        owed,
                        ..record.fetch.take().unwrap_or_default()
                    })
                };
                self.volume.amend(note).await.map_err(write_failed)?;
            }
            // An adopted volume's versions are known only to the status that its first driver
            // wrote.
            if last.objects.is_empty() {
                return Ok(());
            }
            let status = Part::Status {
                target_path: self.volume.path().display().to_string(),
                objects: last.objects,
            };
            self.driver
                .sync(record, class, status, retries)
                .await
                .map(drop)
        };
        match synced.await {
            Ok(()) => {
                self.sync = Schedule {
                    not_before: Instant::now() + self.driver.check_every,
                    ..Schedule::new()
                }
            }
            Err(cause) => {
                self.sync.fail();
                // One failure is usually only a watch that is a moment behind.
                if self.sync.failures > 2 {
                    let message = format_args!("its Secrets or status are behind: {cause}");
                    let notice = Notice::new(Reason::SyncDelayed, message);
                    self.sync.warn(&self.driver.context.events, record, &notice);
                }
            }
        }
    }

    fn report_failure(&mut self, record: &Record, cause: &Notice) {
        let message = format_args!("the old files stay: {cause}");
        let notice = Notice::new(Reason::RefreshFailed, message);
        self.refresh
            .warn(&self.driver.context.events, record, &notice);
    }

    fn warn(&self, record: &Record, notice: &Notice) {
        self.driver
            .context
            .events
            .warn(&record.pod, &record.volume, notice);
    }
}

fn write_failed(error: VolumeError) -> Notice {
    error.notice()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refresh_is_due_by_its_interval_or_a_new_annotation() {
        let (time, value) = (
            |seconds| Timestamp::from_second(seconds).unwrap(),
            |it: &str| Some(it.to_owned()),
        );
        let last = Fetch {
            at: time(1000),
            asked: [value("1"), None],
            ..Fetch::default()
        };
        let minute = Rotation::Every(Duration::from_secs(60));
        for (asked, rotation, now, left) in [
            ([value("1"), None], minute, 1020, Some(40)),
            ([value("1"), None], minute, 2000, Some(0)),
            ([value("1"), None], minute, 10, Some(0)),
            ([value("1"), None], Rotation::Never, 2000, None),
            ([None, None], Rotation::Never, 2000, None),
            ([value("2"), None], Rotation::Never, 1000, Some(0)),
            ([value("1"), value("1")], minute, 1000, Some(0)),
        ] {
            assert_eq!(
                time_left(&last, &asked, rotation, time(now)),
                left.map(Duration::from_secs),
                "{asked:?} at {now}"
            );
        }
    }
}
