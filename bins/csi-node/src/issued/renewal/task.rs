//! One published volume, as the renewal loop sees it.

use std::{sync::Arc, time::Duration};

use keyrail_api::pod::PodFacts;
use keyrail_bus::Notifications;
use keyrail_kube::Changes;
use keyrail_messages::follow::Trust;
use keyrail_node::{
    issuer::{Check, Freshness, IssueRequest, NotServed},
    kubelet::Target,
    pods,
    renewal::{self, Failure, Held, Renewable},
};
use keyrail_pki::PrivateKey;
use keyrail_volume::{
    Notice,
    options::{Format, Options, Password, PasswordSource, Renewal},
    scope::Scope,
};
use tokio::time::timeout;

use super::attempt::Renewer;
use crate::volumes::Record;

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
    renewal::keep_current(&renewer.issuer.classes, &record.pod, &record.volume, volume).await;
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

impl Volume<'_> {
    /// The record as it is now, since an earlier step of the attempt may have changed it.
    fn record(&self, facts: &Facts) -> Arc<Record> {
        let newest = self.renewer.volumes.record(self.target);
        newest.unwrap_or_else(|| facts.record.clone())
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
        let (record, options) = (self.record(facts), &facts.options);
        let names_pod = record.renewal == Renewal::InPlace && options.scopes.contains(&Scope::Pod);
        Held {
            class: Some(options.class.clone()),
            times: record.times,
            is_whole: record.is_whole(),
            renewal: record.renewal,
            revision: record.revision.clone(),
            pod_ips: match names_pod {
                true => facts.pod.ips.clone(),
                false => Vec::new(),
            },
            has_listeners: options.listener_volumes().next().is_some(),
            has_password_secret: options.output.format == Some(Format::TlsPkcs12)
                && matches!(options.output.password, PasswordSource::Secret { .. }),
        }
    }

    async fn check(&mut self, facts: &Facts, check: Check<'_>) -> Result<Freshness, NotServed> {
        let record = self.record(facts);
        self.renewer
            .check(&record, &mut facts.request(), check)
            .await
    }

    async fn renew(&mut self, facts: &Facts) -> Result<(), Failure> {
        let mut request = IssueRequest {
            key: self.spare_key.take(),
            ..facts.request()
        };
        let outcome = self.renewer.renew(&self.record(facts), &mut request).await;
        self.spare_key = request.key.filter(|_| outcome.is_err());
        outcome
    }

    async fn replace_trust(
        &mut self,
        facts: &Facts,
        trust: &Trust,
        password: Option<Password>,
    ) -> Result<(), Failure> {
        let (record, request) = (self.record(facts), &mut facts.request());
        self.renewer
            .replace_trust(&record, request, trust, password)
            .await
    }

    fn report(&self, facts: &Facts, outcome: Result<(), &Notice>) {
        match outcome {
            Ok(()) => self.renewer.examiner.note_attempt(&facts.record, None),
            Err(cause) => self.renewer.report_failure(&facts.record, cause),
        }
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
