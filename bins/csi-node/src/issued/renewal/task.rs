//! One published volume, as the renewal loop sees it.

use std::{sync::Arc, time::Duration};

use keyrail_api::pod::PodFacts;
use keyrail_bus::Notifications;
use keyrail_kube::Changes;
use keyrail_node::{
    issuer::{IssueRequest, Patience},
    kubelet::Target,
    pods,
    renewal::{Attempted, Held, Renewable, Schedule},
};
use keyrail_pki::PrivateKey;
use keyrail_volume::{
    Notice,
    options::{Options, Renewal},
    scope::Scope,
};
use tokio::time::timeout;

use super::attempt::Renewer;
use crate::volumes::Record;

/// The first check only catches changes between the mount and this task's start, so it can wait
/// while other mounts go first.
const FIRST_CHECK: Duration = Duration::from_secs(2);
const LOOK_FOR_POD_EVERY: Duration = Duration::from_secs(60);

struct Volume<'a> {
    renewer: &'a Renewer,
    target: &'a Target,
    pods: Changes,
    listeners: Option<Notifications>,
    /// Kept from a try that failed, because an RSA key is slow to make.
    spare_key: Option<PrivateKey>,
}

struct Facts {
    record: Arc<Record>,
    pod: Arc<PodFacts>,
    options: Options,
}

pub async fn run(renewer: Arc<Renewer>, record: Arc<Record>) {
    let context = &renewer.context;
    let volume = Volume {
        renewer: &renewer,
        target: &record.target,
        pods: context.pods.changes(),
        listeners: None,
        spare_key: None,
    };
    // Check at once if the Pod has its IP address, since that often arrives just after the mount.
    let pod = context.pods.cached(&record.pod);
    let has_ips = pod.is_some_and(|it| !it.ips.is_empty());
    let schedule = Schedule {
        rounds: &renewer.rounds,
        connections: context.bus.connections(),
        namespace: &record.pod.namespace,
        first_check: if has_ips { Duration::ZERO } else { FIRST_CHECK },
        // The first check may be the one that adds the Pod's address.
        patience: Patience::none(),
    };
    schedule.keep_current(volume).await;
}

impl Facts {
    fn request(&self) -> IssueRequest<'_> {
        IssueRequest {
            in_use_by: Some(&self.pod),
            source: self.record.revision.source.as_deref(),
            ..IssueRequest::new(&self.record.pod, &self.record.volume, &self.options)
        }
    }
}

impl Renewable for Volume<'_> {
    type Facts = Facts;

    async fn facts(&mut self) -> Option<Facts> {
        let Renewer {
            context,
            issuer,
            volumes,
            ..
        } = self.renewer;
        loop {
            let record = volumes.record(self.target)?;
            if let Some(pod) = context.pods.cached(&record.pod)
                && !pod.is_finished
                && let Some(Ok(options)) = pod.volume(&record.volume).map(|it| pod.options(it))
            {
                let facts = Facts {
                    record,
                    pod,
                    options,
                };
                if self.listeners.is_none() && facts.record.renewal == Renewal::InPlace {
                    self.listeners = issuer.listener_changes(&facts.request()).await;
                }
                return Some(facts);
            }
            // The kubelet unpublishes it, unless the Pod's directory was removed while csi-node
            // was down.
            let _ = volumes.handle(self.target).forget_if_gone().await;
            let _ = timeout(LOOK_FOR_POD_EVERY, self.pods.of(&pods::key(&record.pod))).await;
        }
    }

    fn held(&self, facts: &Facts) -> Held {
        let newest = self.renewer.volumes.record(self.target);
        let record = newest.as_ref().unwrap_or(&facts.record);
        Held {
            class: Some(facts.options.class.clone()),
            times: record.times,
            is_whole: record.is_whole(),
        }
    }

    async fn attempt(
        &mut self,
        facts: &Facts,
        patience: &mut Patience,
    ) -> Result<Attempted, Option<Notice>> {
        let mut request = IssueRequest {
            key: self.spare_key.take(),
            patience: *patience,
            ..facts.request()
        };
        let outcome = self.renewer.attempt(&facts.record, &mut request).await;
        *patience = request.patience;
        match outcome {
            Ok(Attempted::Done) => self.renewer.watchdog.note_attempt(self.target, None),
            _ => self.spare_key = request.key,
        }
        outcome
    }

    fn report(&self, facts: &Facts, cause: &Notice) {
        self.renewer.report_failure(&facts.record, cause);
    }

    async fn new_addresses(&mut self, Facts { pod, options, .. }: &Facts) {
        let of_pod = async {
            loop {
                self.pods.of(&pods::key(&pod.id)).await;
                let now = self.renewer.context.pods.cached(&pod.id);
                if options.scopes.contains(&Scope::Pod) && now.is_none_or(|it| it.ips != pod.ips) {
                    return;
                }
            }
        };
        tokio::select! {
            () = of_pod => {}
            () = Notifications::next_of(&mut self.listeners) => {}
        }
    }
}
