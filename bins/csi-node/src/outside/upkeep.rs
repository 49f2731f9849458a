//! One volume's life after its mount: rotation, and keeping its Secrets and status.
//!
//! Only the kubelet has the Pod's credentials. So this starts with a call of the kubelet, also after a restart,
//! and uses those of its latest call.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_api::{
    pod::PodFacts,
    store::{Class, Rotation},
};
use keyrail_bus::{UNAVAILABLE, store::Part};
use keyrail_kube::Key;
use keyrail_volume::Notice;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::{Handover, Outside};
use crate::{
    pods,
    store::{Fetch, Record, Slot, StoreError},
};

const LONGEST_SLEEP: Duration = Duration::from_secs(60);
const SAY_AGAIN_AFTER: Duration = Duration::from_secs(600);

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

/// Gives the volume's task the newest credentials, and starts it if need be.
pub fn hand_over(outside: &Arc<Outside>, slot: &Slot, handover: Arc<Handover>) {
    let (target, mut all) = (handover.request.target.clone(), outside.handovers.lock());
    if all
        .get(&target)
        .is_some_and(|task| task.send(handover.clone()).is_ok())
    {
        return;
    }
    let (sender, handovers) = watch::channel(handover);
    all.insert(target, sender);
    let (outside, slot) = (outside.clone(), slot.clone());
    tokio::spawn(async move {
        let (refresh, sync) = (Schedule::new(), Schedule::new());
        let upkeep = Upkeep {
            outside: &outside,
            slot: &slot,
            handovers,
            refresh,
            sync,
            seen: None,
        };
        slot.unpublished().run_until_cancelled(upkeep.run()).await;
        outside.handovers.lock().retain(|_, task| !task.is_closed());
    });
}

/// When something may next be tried.
struct Schedule {
    not_before: Instant,
    failures: u32,
    told: Option<Instant>,
}

impl Schedule {
    fn new() -> Self {
        Self {
            not_before: Instant::now(),
            failures: 0,
            told: None,
        }
    }

    fn left(&self) -> Duration {
        self.not_before.duration_since(Instant::now())
    }

    /// Backs off to about a minute.
    fn fail(&mut self) {
        let pause =
            Duration::from_secs(1 << self.failures.min(6)).mul_f64(1.0 - fastrand::f64() / 4.0);
        (self.not_before, self.failures) =
            (Instant::now() + pause, self.failures.saturating_add(1));
    }

    fn may_tell(&mut self) -> bool {
        self.told.take_if(|told| told.elapsed() > SAY_AGAIN_AFTER);
        self.told.is_none() && self.told.replace(Instant::now()).is_none()
    }
}

struct Upkeep<'a> {
    outside: &'a Outside,
    slot: &'a Slot,
    handovers: watch::Receiver<Arc<Handover>>,
    refresh: Schedule,
    sync: Schedule,
    /// The class's version and the wishes for a refresh, at the last look.
    seen: Option<(String, Asked)>,
}

impl Upkeep<'_> {
    async fn run(mut self) {
        let (outside, target) = (self.outside, self.handovers.borrow().request.target.clone());
        while self
            .slot
            .forget_if_gone()
            .await
            .is_ok_and(|is_gone| !is_gone)
        {
            let Some(record) = outside.store.record(&target) else {
                return;
            };
            let (mut pod_changes, mut class_changes) =
                (outside.node.pods.changes(), outside.classes.changes());
            let pod = outside
                .node
                .pods
                .cached(&record.pod)
                .filter(|pod| !pod.is_deleting && !pod.is_finished);
            let name = pod
                .as_ref()
                .and_then(|pod| pod.outside.as_ref()?.class_of(&record.volume));
            let pause = match pod
                .as_ref()
                .zip(name.map(|name| outside.class(&record.pod.namespace, name)))
            {
                Some((pod, Ok(class))) => self.look_after(&record, pod, &class).await,
                Some((_, Err(cause))) if cause.reason != UNAVAILABLE => {
                    self.complain(&record, &cause);
                    LONGEST_SLEEP
                }
                _ => LONGEST_SLEEP,
            };
            let pod_key = pods::key(&record.pod);
            let class_key = Key::new(&record.pod.namespace, name.map_or("", |name| name.as_str()));
            tokio::select! {
                () = sleep(pause.min(LONGEST_SLEEP)) => {}
                () = pod_changes.of(&pod_key) => {}
                () = class_changes.of(&class_key) => {}
                handed = self.handovers.changed() => if handed.is_err() { return },
            }
        }
    }

    /// Does the next thing that is due, and says how long until another may be.
    async fn look_after(&mut self, record: &Record, pod: &PodFacts, class: &Class) -> Duration {
        let now = (class.version.clone(), asked(pod, class));
        if self.seen.as_ref() != Some(&now) {
            (self.refresh, self.sync, self.seen) =
                (Schedule::new(), Schedule::new(), Some(now.clone()));
        }
        class
            .warnings
            .iter()
            .for_each(|warning| self.tell(record, warning));
        let (last, rotation) = (
            record.fetch.clone().unwrap_or_default(),
            class.rotation.unwrap_or(self.outside.rotation),
        );
        let left = if record.is_whole() {
            time_left(&last, &now.1, rotation, Timestamp::now())
        } else {
            Some(Duration::ZERO)
        };
        let until_refresh = left.map_or(Duration::MAX, |left| left.max(self.refresh.left()));
        // The Secrets come first, so that a provider that hangs does not hold them up.
        if self.sync.left().is_zero() && record.is_whole() {
            self.keep_synced(record, class, last).await;
        } else if until_refresh.is_zero() {
            // Whoever asks for a refresh also wants the Secrets put right, whether or not the files change.
            let is_unsynced = last.is_unsynced || last.asked != now.1;
            self.keep_fresh(
                record,
                class,
                Fetch {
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

    async fn keep_fresh(&mut self, record: &Record, class: &Class, last: Fetch) {
        let _turn = self.slot.turn_to_fetch().await;
        let handover = self.handovers.borrow().clone();
        let refreshed = async {
            let fetched = self
                .outside
                .providers
                .fetch(class, &handover, self.slot, record)
                .await?;
            let needs_sync = fetched.objects != last.objects || last.is_unsynced;
            let mut record = record.clone();
            record.fetch = Some(Fetch {
                at: Timestamp::now(),
                objects: fetched.objects,
                ..last
            });
            let provided = self
                .slot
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
                self.slot.give_up().await;
                self.refresh.fail();
                self.complain(record, &cause);
                "failed"
            }
        };
        self.outside
            .refreshes
            .get_or_create(&[("outcome", outcome)])
            .inc();
    }

    async fn keep_synced(&mut self, record: &Record, class: &Class, last: Fetch) {
        let synced = async {
            let mut owed = Vec::new();
            if !class.secrets.is_empty() {
                let files = self.slot.read_provided(None).await.map_err(write_failed)?;
                owed = self
                    .outside
                    .sync_secrets(record, class, &files, |name| {
                        last.is_unsynced || last.owed.contains(name)
                    })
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
                self.slot.amend(note).await.map_err(write_failed)?;
            }
            // An adopted volume's versions are known only to the status that its first driver wrote.
            if last.objects.is_empty() {
                return Ok(());
            }
            let status = Part::Status {
                target_path: self.slot.path().display().to_string(),
                objects: last.objects,
            };
            self.outside.sync(record, class, status).await.map(drop)
        };
        match synced.await {
            Ok(()) => {
                self.sync = Schedule {
                    not_before: Instant::now() + self.outside.check_every,
                    ..Schedule::new()
                }
            }
            Err(cause) => {
                self.sync.fail();
                // One failure is usually only a watch that is a moment behind.
                if self.sync.failures > 2 && self.sync.may_tell() {
                    self.tell(
                        record,
                        &Notice::new(
                            "SyncDelayed",
                            format_args!("its Secrets or status are behind: {cause}"),
                        ),
                    );
                }
            }
        }
    }

    fn complain(&mut self, record: &Record, cause: &Notice) {
        if self.refresh.may_tell() {
            self.tell(
                record,
                &Notice::new("RefreshFailed", format_args!("the old files stay: {cause}")),
            );
        }
    }

    fn tell(&self, record: &Record, notice: &Notice) {
        self.outside
            .node
            .events
            .tell(&record.pod, &record.volume, notice);
    }
}

fn write_failed(error: StoreError) -> Notice {
    Notice::new("WriteFailed", error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refresh_is_due_by_its_interval_or_a_new_wish() {
        let (time, wish) = (
            |seconds| Timestamp::from_second(seconds).unwrap(),
            |it: &str| Some(it.to_owned()),
        );
        let last = Fetch {
            at: time(1000),
            asked: [wish("1"), None],
            ..Fetch::default()
        };
        let minute = Rotation::Every(Duration::from_secs(60));
        for (asked, rotation, now, left) in [
            ([wish("1"), None], minute, 1020, Some(40)),
            ([wish("1"), None], minute, 2000, Some(0)),
            ([wish("1"), None], minute, 10, Some(0)),
            ([wish("1"), None], Rotation::Never, 2000, None),
            ([None, None], Rotation::Never, 2000, None),
            ([wish("2"), None], Rotation::Never, 1000, Some(0)),
            ([wish("1"), wish("1")], minute, 1000, Some(0)),
        ] {
            assert_eq!(
                time_left(&last, &asked, rotation, time(now)),
                left.map(Duration::from_secs),
                "{asked:?} at {now}"
            );
        }
    }
}
