//! The steps that keep a volume's files current: a check, new trust, and a renewal.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_fair::Permit;
use keyrail_messages::{
    follow::{Anchors, Trust},
    issue::Body,
};
use keyrail_node::{
    context::Context,
    issuer::{Check, Freshness, IssueRequest, IssuerClient, NotServed},
    limits,
    renewal::Failure,
};
use keyrail_runtime::{Metrics, clock};
use keyrail_volume::{
    Notice, Reason,
    options::{Password, Renewal},
};
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};

use super::plan;
use crate::{
    issued::{
        render,
        trouble::{Examiner, renewal_failed},
    },
    volumes::{Filled, Record, VolumeError, Volumes},
};

/// A renewal that has queued for this long tells its Pod why.
const LONG_WAIT: Duration = Duration::from_secs(10);

pub struct Renewer {
    pub context: Arc<Context>,
    pub issuer: Arc<IssuerClient>,
    pub volumes: Arc<Volumes>,
    pub examiner: Arc<Examiner>,
    pub metrics: RenewalMetrics,
}

pub struct RenewalMetrics {
    renewals: Family<[(&'static str, &'static str); 1], Counter>,
    pub volumes: Gauge,
}

impl RenewalMetrics {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            renewals: metrics.add(
                "renewals",
                "Attempts to keep a volume current, by outcome",
                Family::default(),
            ),
            volumes: metrics.add("volumes", "Volumes on this node", Gauge::default()),
        }
    }
}

impl Renewer {
    pub(super) async fn check(
        &self,
        record: &Record,
        request: &mut IssueRequest<'_>,
        check: Check<'_>,
    ) -> Result<Freshness, NotServed> {
        // A Pod that drains needs only to stay valid, and its listeners may have gone already.
        if is_deleting(request) {
            return Err(NotServed::PodIsDeleting);
        }
        let _permit = self.permit(record, false).await;
        let answer = self.issuer.check(request, check).await;
        match answer {
            Ok(Freshness::Postponed) => self.count("postponed"),
            Ok(Freshness::Current { mode, .. }) if mode.is_some() && mode != record.mode => {
                let handle = self.volumes.handle(&record.target);
                let noted = handle.amend(move |it| it.mode = mode).await;
                noted.map_err(|error| NotServed::Waiting(error.notice()))?;
            }
            _ => {}
        }
        answer
    }

    /// `password` is the one from the volume's Secret, if it has one.
    pub(super) async fn replace_trust(
        &self,
        old: &Record,
        request: &mut IssueRequest<'_>,
        trust: &Trust,
        password: Option<Password>,
    ) -> Result<(), Failure> {
        let permit = self.permit(old, false).await;
        let file = match &trust.anchors {
            Anchors::Bundle(bundle) => {
                render::trust_file(bundle, &request.options.output, password)
            }
            Anchors::Spiffe(_) => None,
        };
        let handle = self.volumes.handle(&old.target);
        let filled = match file {
            Some(file) => handle
                .replace_trust(file, trust.clone())
                .await
                .map_err(write_failed)?,
            None => None,
        };
        drop(permit);
        match filled {
            Some(Filled::Done { overwritten }) => {
                let overwritten = overwritten.iter().map(render::overwritten);
                for notice in overwritten.chain(trust.warnings.iter().cloned()) {
                    self.context.events.warn(&old.pod, &old.volume, &notice);
                }
                tracing::info!(pod = %old.pod, volume = %old.volume, "wrote new trust");
                self.count("new_trust");
                Ok(())
            }
            Some(Filled::Unpublished) => Ok(()),
            // Nothing says that the new trust verifies what the Pod has put there.
            None => self.renew(old, request).await,
        }
    }

    /// Waits for a renewal permit. Namespaces take turns. Within each, renewals go before other
    /// steps, and the nearest expiry first.
    async fn permit(&self, record: &Record, is_renewal: bool) -> Permit {
        let namespace = &record.pod.namespace;
        let expiry = record.times.expires_at.filter(|_| is_renewal);
        let rank = expiry.map_or(i64::MAX, Timestamp::as_second);
        let warn_if_slow = async {
            tokio::time::sleep(LONG_WAIT).await;
            let is_due = record.times.renew_at.is_some_and(|it| it <= clock::now());
            if is_due && self.issuer.recent_outage().is_none() {
                self.context.events.warn(
                    &record.pod,
                    &record.volume,
                    &limits::throttled(namespace),
                );
            }
            std::future::pending().await
        };
        tokio::select! {
            permit = self.context.limits.renewals.acquire_ranked(namespace.as_str(), rank) => permit,
            never = warn_if_slow => never,
        }
    }

    pub(super) async fn renew(
        &self,
        old: &Record,
        request: &mut IssueRequest<'_>,
    ) -> Result<(), Failure> {
        let (_permit, handle) = (
            self.permit(old, true).await,
            self.volumes.handle(&old.target),
        );
        if handle.forget_if_gone().await.map_err(write_failed)? {
            return Ok(());
        }
        self.context
            .limits
            .renewal_rate
            .take(old.pod.namespace.as_str())
            .await;
        let mut issued = match self.issuer.for_live_pod(request).await {
            Ok(issued) => issued,
            Err(NotServed::PodIsDeleting) => return Err(None),
            Err(NotServed::Waiting(cause) | NotServed::Refused(cause)) => return Err(Some(cause)),
        };
        let mut record = old.clone();
        let filling = render::files(&issued, request.options, &mut record);
        request.key = issued.key.take();
        let mut filling = filling?;
        filling.pod_ips = request
            .in_use_by
            .map(|pod| pod.ips.clone())
            .unwrap_or_default();
        let may_be_copy =
            old.times.renew_at.is_none() && matches!(issued.content.body, Body::Files(_));
        let new_names = filling.files.iter().map(|file| &file.name).collect();
        plan::check_no_file_goes(&Vec::from_iter(old.file_names()), &new_names, may_be_copy)?;
        let Filled::Done { overwritten: lost } =
            handle.renew(record, filling).await.map_err(write_failed)?
        else {
            return Ok(());
        };
        let is_last_resort =
            old.renewal == Renewal::Restart && old.is_whole() && old.times.renew_at.is_some();
        let last_resort = is_last_resort.then(|| {
            let fix = "restart it, since it may never read them. Its other Events may say why it was not evicted";
            Notice::new(
                Reason::RestartOverdue,
                format_args!(
                    "the Pod has outlived its restart time, and its files were renewed as a last resort: {fix}"
                ),
            )
        });
        for notice in issued
            .content
            .warnings
            .into_iter()
            .chain(lost.iter().map(render::overwritten))
            .chain(last_resort)
        {
            self.context.events.warn(&old.pod, &old.volume, &notice);
        }
        tracing::info!(pod = %old.pod, volume = %old.volume, "renewed");
        self.count(if is_last_resort {
            "last_resort"
        } else {
            "renewed"
        });
        Ok(())
    }

    pub(super) fn report_failure(&self, record: &Record, cause: &Notice) {
        self.count("failed");
        let notice = renewal_failed(record, cause);
        self.examiner.note_attempt(record, Some(cause.clone()));
        self.context
            .events
            .warn(&record.pod, &record.volume, &notice);
    }

    fn count(&self, outcome: &'static str) {
        self.metrics
            .renewals
            .get_or_create(&[("outcome", outcome)])
            .inc();
    }
}

fn is_deleting(request: &IssueRequest<'_>) -> bool {
    request.in_use_by.is_some_and(|pod| pod.is_deleting)
}

fn write_failed(error: VolumeError) -> Failure {
    Some(error.notice())
}
