//! One volume's life after its mount.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_api::pod::PodFacts;
use keyrail_bus::{Notifications, UNAVAILABLE, classes::ClassChanged};
use keyrail_kube::Changes;
use keyrail_volume::{
    Notice,
    options::{Options, Renewal},
    scope::Scope,
};
use tokio::{
    sync::{broadcast, watch},
    time::{Instant, sleep_until},
};

use super::{Renewer, overwritten};
use crate::{
    pods,
    publish::next,
    source::{Freshness, NotServed, Order},
    store::{Filled, Record, StoreError},
    target::Target,
};

/// The first look only catches news from between the mount and this task's start. Other mounts go first.
const FIRST_LOOK: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);
/// Timers stand still while a machine is suspended, and certificates do not.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// What may have made a volume stale. It is listened for before each look, so none is missed.
struct News {
    pods: Changes,
    classes: broadcast::Receiver<ClassChanged>,
    listeners: Option<Notifications>,
    connections: watch::Receiver<()>,
}

pub async fn tend(renewer: Arc<Renewer>, target: Target) {
    let (node, store) = (&renewer.node, &renewer.node.store);
    let (pods, classes, connections) = (
        node.pods.changes(),
        node.source.class_news(),
        node.source.bus.connections(),
    );
    let mut news = News {
        pods,
        classes,
        listeners: None,
        connections,
    };
    // A Pod's IP is the one piece of news that often does come that soon.
    let has_ips = store
        .record(&target)
        .and_then(|it| node.pods.cached(&it.pod))
        .is_some_and(|it| !it.ips.is_empty());
    let (mut next_check, mut failures) = (
        Instant::now() + if has_ips { Duration::ZERO } else { FIRST_LOOK },
        0,
    );
    while let Some(record) = store.record(&target) {
        let pod = node.pods.cached(&record.pod).filter(|pod| !pod.is_finished);
        let options = pod
            .as_ref()
            .and_then(|pod| pod.options(pod.volume(&record.volume)?).ok());
        let Some((pod, options)) = pod.zip(options) else {
            // The kubelet unpublishes it, unless the Pod's directory went while we were away.
            let _ = store.slot(&target).forget_if_gone().await;
            let _ =
                tokio::time::timeout(LONGEST_SLEEP, news.pods.of(&pods::key(&record.pod))).await;
            continue;
        };
        let mut order = Order {
            in_use_by: Some(&pod),
            ..Order::new(&record.pod, &record.volume, &options)
        };
        if news.listeners.is_none() && record.renewal == Renewal::InPlace {
            news.listeners = node.source.news(&order).await;
        }
        if Instant::now() >= next_check || (failures == 0 && is_due(&record)) {
            let outcome = renewer.look_after(&record, &mut order).await;
            failures = if outcome.is_ok() { 0 } else { failures + 1 };
            next_check = Instant::now() + renewer.pause(&record, failures);
            if let Err(Some(cause)) = outcome {
                renewer.complain(&record, &cause);
            }
        }
        let renew_at = store
            .record(&target)
            .and_then(|record| record.times.renew_at)
            .filter(|_| failures == 0);
        let until_due = renew_at.map_or(Duration::MAX, |time| {
            time.duration_since(Timestamp::now())
                .try_into()
                .unwrap_or(FIRST_RETRY)
        });
        tokio::select! {
            () = sleep_until(next_check.min(Instant::now() + until_due.min(LONGEST_SLEEP))) => {}
            () = news.about(&renewer, &pod, &options) => next_check = Instant::now(),
        }
    }
}

fn is_due(record: &Record) -> bool {
    !record.is_whole()
        || record
            .times
            .renew_at
            .is_some_and(|time| time <= Timestamp::now())
}

impl News {
    async fn about(&mut self, renewer: &Renewer, pod: &PodFacts, options: &Options) {
        let of_pod = async {
            loop {
                self.pods.of(&pods::key(&pod.id)).await;
                if options.scopes.contains(&Scope::Pod)
                    && renewer
                        .node
                        .pods
                        .cached(&pod.id)
                        .is_none_or(|now| now.ips != pod.ips)
                {
                    return;
                }
            }
        };
        let concerns_us = |change: ClassChanged| {
            change.class == options.class
                && change.namespace.is_none_or(|it| it == pod.id.namespace)
        };
        // An error means that news was dropped.
        let of_class = async {
            while self
                .classes
                .recv()
                .await
                .is_ok_and(|change| !concerns_us(change))
            {}
        };
        tokio::select! {
            () = of_pod => {}
            () = of_class => {}
            () = next(&mut self.listeners) => {}
            _ = self.connections.changed() => {}
        }
    }
}

/// The cause, if the Pod's owner should hear of it.
type Failure = Option<Notice>;

impl Renewer {
    async fn look_after(&self, record: &Record, order: &mut Order<'_>) -> Result<(), Failure> {
        let _turn = self.turns.acquire().await;
        if self
            .node
            .store
            .slot(&record.target)
            .forget_if_gone()
            .await
            .map_err(write_failed)?
        {
            return Ok(());
        }
        if is_due(record) {
            return self.renew(record, order).await;
        }
        // A Pod that drains needs only to stay valid, and its listeners may have gone already.
        if order.in_use_by.is_some_and(|pod| pod.is_deleting) {
            return Ok(());
        }
        match (
            self.node.source.check(order, &record.revision).await,
            record.renewal,
        ) {
            (Ok(Freshness::Stale { .. }), Renewal::InPlace) => self.renew(record, order).await,
            (Ok(Freshness::Stale { by: Some(by) }), Renewal::Restart) => {
                self.bring_restart_forward(record, by).await
            }
            (Ok(_) | Err(NotServed::PodIsDeleting), _) => Ok(()),
            // Its source has gone, which is worth knowing before the files run out.
            (Err(NotServed::Waiting(cause) | NotServed::Refused(cause)), Renewal::InPlace)
                if cause.reason != UNAVAILABLE =>
            {
                Err(Some(cause))
            }
            (Err(_), _) => Err(None),
        }
    }

    async fn renew(&self, old: &Record, order: &mut Order<'_>) -> Result<(), Failure> {
        let material = match self.node.source.for_live_pod(order).await {
            Ok(material) => material,
            Err(NotServed::PodIsDeleting) => return Err(None),
            Err(NotServed::Waiting(cause) | NotServed::Refused(cause)) => return Err(Some(cause)),
        };
        let mut record = old.clone();
        let filling = material.render(order.options, &mut record)?;
        // A Pod that was due for a restart still is.
        record.times.restart_at = old.times.restart_at;
        let slot = self.node.store.slot(&old.target);
        let Filled::Done { overwritten: lost } =
            slot.renew(record, filling).await.map_err(write_failed)?
        else {
            return Ok(());
        };
        let is_last_resort = old.renewal == Renewal::Restart && old.is_whole();
        let last_resort = is_last_resort.then(|| {
            let fix = "restart it, since it may never read them, and check that commons-operator can evict it";
            Notice::new(
                "RestartOverdue",
                format_args!(
                    "the Pod has outlived its restart time, and its files were renewed as a last resort: {fix}"
                ),
            )
        });
        for notice in material
            .content
            .warnings
            .into_iter()
            .chain(lost.iter().map(overwritten))
            .chain(last_resort)
        {
            self.node.events.tell(&old.pod, &old.volume, &notice);
        }
        tracing::info!(pod = %old.pod, volume = %old.volume, "renewed");
        self.count(if is_last_resort {
            "last_resort"
        } else {
            "renewed"
        });
        Ok(())
    }

    /// A `restart` volume never sees a new bundle, so its Pod must go before a new CA signs.
    async fn bring_restart_forward(&self, record: &Record, by: Timestamp) -> Result<(), Failure> {
        let now = Timestamp::now();
        let share = |share: f64| {
            now + by
                .duration_since(now)
                .max(jiff::SignedDuration::ZERO)
                .mul_f64(share)
        };
        if record.times.renew_at.is_some_and(|time| time <= by) {
            return Ok(());
        }
        // Spread out, so that a cluster's Pods do not all go together.
        let (restart_at, renew_at) = (share(fastrand::f64() * 0.6), share(0.9));
        let hasten = move |record: &mut Record| {
            record.times.restart_at = Some(
                record
                    .times
                    .restart_at
                    .map_or(restart_at, |time| time.min(restart_at)),
            );
            record.times.renew_at = Some(renew_at);
        };
        self.node
            .store
            .slot(&record.target)
            .amend(hasten)
            .await
            .map_err(write_failed)?;
        let message =
            format!("the restart time is brought forward, because a new CA signs from {by:.0}");
        self.node.events.tell(
            &record.pod,
            &record.volume,
            &Notice::new("RestartHastened", message),
        );
        Ok(())
    }

    fn complain(&self, record: &Record, cause: &Notice) {
        self.count("failed");
        let until = record
            .times
            .expires_at
            .map(|time| format!(", and expire at {time:.0}"))
            .unwrap_or_default();
        let notice = Notice::new(
            "RenewalFailed",
            format_args!("the old files stay{until}: {cause}"),
        );
        self.node.events.tell(&record.pod, &record.volume, &notice);
    }

    /// Until the next look. Failures back off, but leave several more tries before the files expire.
    fn pause(&self, record: &Record, failures: u32) -> Duration {
        let left = record
            .times
            .expires_at
            .and_then(|time| Duration::try_from(time.duration_since(Timestamp::now())).ok());
        let pause = match failures {
            0 => self.check_every,
            _ => {
                (FIRST_RETRY * (1 << (failures - 1).min(8))).min(left.map_or(LAST_RETRY, |left| {
                    (left / 4).clamp(FIRST_RETRY / 2, LAST_RETRY)
                }))
            }
        };
        pause.mul_f64(1.0 - fastrand::f64() / 4.0)
    }

    fn count(&self, outcome: &'static str) {
        self.renewals.get_or_create(&[("outcome", outcome)]).inc();
    }
}

fn write_failed(error: StoreError) -> Failure {
    Some(Notice::new("WriteFailed", error))
}
