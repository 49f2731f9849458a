//! The task that checks and renews one volume: at its times, and whenever something changes that it
//! is made from.

use std::{sync::Arc, time::Duration};

use keyrail_api::pod::PodFacts;
use keyrail_bus::Notifications;
use keyrail_kube::Changes;
use keyrail_node::{
    issuer::{IssueRequest, Patience},
    kubelet::Target,
    pods,
    renewal::{self, FIRST_RETRY},
    rounds::DueChanges,
};
use keyrail_runtime::clock;
use keyrail_volume::{
    options::{Options, Renewal},
    scope::Scope,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use super::attempt::{Attempted, Renewer, is_due};

/// The first check only catches changes between the mount and this task's start, so it can wait
/// while other mounts go first.
const FIRST_CHECK: Duration = Duration::from_secs(2);
/// The record is read again this often, since a repeated mount may have changed it.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// What may have made a volume stale. These are subscribed to before each check, so no change is
/// missed.
struct Triggers {
    pods: Changes,
    classes: DueChanges,
    listeners: Option<Notifications>,
    connections: watch::Receiver<()>,
}

pub async fn run(renewer: Arc<Renewer>, target: Target) {
    let Renewer {
        context,
        issuer,
        volumes,
        ..
    } = &*renewer;
    let mut triggers = Triggers {
        pods: context.pods.changes(),
        classes: renewer.rounds.changes(),
        listeners: None,
        connections: context.bus.connections(),
    };
    // Check at once if the Pod has its IP address, since that often arrives just after the mount.
    let has_ips = volumes
        .record(&target)
        .and_then(|it| context.pods.cached(&it.pod))
        .is_some_and(|it| !it.ips.is_empty());
    let mut next_check = Instant::now() + if has_ips { Duration::ZERO } else { FIRST_CHECK };
    let mut failures = 0;
    // Kept from a try that failed, because an RSA key is slow to make.
    let mut spare_key = None;
    // The first check may be the one that adds the Pod's address.
    let mut patience = Patience::none();
    while let Some(record) = volumes.record(&target) {
        let pod = context
            .pods
            .cached(&record.pod)
            .filter(|pod| !pod.is_finished);
        let options = pod
            .as_ref()
            .and_then(|pod| pod.options(pod.volume(&record.volume)?).ok());
        let Some((pod, options)) = pod.zip(options) else {
            // The kubelet unpublishes it, unless the Pod's directory was removed while csi-node
            // was down.
            let _ = volumes.handle(&target).forget_if_gone().await;
            let _ = tokio::time::timeout(LONGEST_SLEEP, triggers.pods.of(&pods::key(&record.pod)))
                .await;
            continue;
        };
        let mut request = IssueRequest {
            in_use_by: Some(&pod),
            source: record.revision.source.as_deref(),
            patience,
            ..IssueRequest::new(&record.pod, &record.volume, &options)
        };
        if triggers.listeners.is_none() && record.renewal == Renewal::InPlace {
            triggers.listeners = issuer.listener_changes(&request).await;
        }
        if Instant::now() >= next_check || (failures == 0 && is_due(&record)) {
            request.key = spare_key.take();
            let outcome = renewer.attempt(&record, &mut request).await;
            (spare_key, patience) = (request.key.take(), request.patience);
            let mut until_round = renewer.rounds.until_next();
            match outcome {
                Ok(Attempted::Done) => {
                    (failures, spare_key, patience) = (0, None, Patience::default());
                    renewer.watchdog.note_attempt(&target, None);
                }
                Ok(Attempted::Postponed(time)) => until_round = time,
                Err(cause) => {
                    failures += 1;
                    if let Some(cause) = cause
                        && renewal::is_worth_an_event(&cause, failures, is_due(&record))
                    {
                        renewer.report_failure(&record, &cause);
                    }
                }
            }
            let (now, chance) = (clock::now(), fastrand::f64());
            next_check =
                Instant::now() + renewal::pause(until_round, &record.times, failures, now, chance);
        }
        let renew_at = volumes
            .record(&target)
            .and_then(|record| record.times.renew_at)
            .filter(|_| failures == 0);
        let due = async {
            match renew_at {
                Some(time) if time > clock::now() => clock::sleep_until(time).await,
                Some(_) => sleep(FIRST_RETRY).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = sleep_until(next_check.min(Instant::now() + LONGEST_SLEEP)) => {}
            () = due => {}
            trigger = triggers.next(&renewer, &pod, &options) => {
                next_check = Instant::now();
                if trigger == Trigger::Addresses {
                    patience = Patience::none();
                }
            }
        }
    }
}

#[derive(PartialEq)]
enum Trigger {
    /// Those of the Pod or its listeners.
    Addresses,
    /// It has changed, or a notification may have been missed.
    Class,
}

impl Triggers {
    async fn next(&mut self, renewer: &Renewer, pod: &PodFacts, options: &Options) -> Trigger {
        let of_pod = async {
            loop {
                self.pods.of(&pods::key(&pod.id)).await;
                if options.scopes.contains(&Scope::Pod)
                    && renewer
                        .context
                        .pods
                        .cached(&pod.id)
                        .is_none_or(|now| now.ips != pod.ips)
                {
                    return;
                }
            }
        };
        tokio::select! {
            () = of_pod => Trigger::Addresses,
            () = self.classes.of(Some(&options.class), &pod.id.namespace) => Trigger::Class,
            () = Notifications::next_of(&mut self.listeners) => Trigger::Addresses,
            _ = self.connections.changed() => Trigger::Class,
        }
    }
}
