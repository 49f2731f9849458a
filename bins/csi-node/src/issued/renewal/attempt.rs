//! One attempt to keep a volume current: a check, and a renewal if it is due or stale.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_fair::Permit;
use keyrail_messages::issue::Body;
use keyrail_node::{
    context::Context,
    issuer::{Freshness, IssueRequest, IssuerClient, NotServed},
    limits,
    renewal::{self, Attempted, Step},
    rounds::Rounds,
};
use keyrail_runtime::{Metrics, clock};
use keyrail_volume::{Notice, Reason, options::Renewal};
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};

use super::plan;
use crate::{
    issued::{
        render, sub_path,
        trouble::{Watchdog, renewal_failed},
    },
    volumes::{Filled, Record, VolumeError, Volumes},
};

/// A renewal that has queued for this long tells its Pod why.
const LONG_WAIT: Duration = Duration::from_secs(10);

pub struct Renewer {
    pub context: Arc<Context>,
    pub issuer: Arc<IssuerClient>,
    pub volumes: Arc<Volumes>,
    pub watchdog: Arc<Watchdog>,
    pub rounds: Rounds,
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

fn is_due(record: &Record) -> bool {
    renewal::is_due(&record.times, record.is_whole(), clock::now())
}

/// The cause, if the Pod's owner should hear of it.
type Failure = Option<Notice>;

impl Renewer {
    pub(super) async fn attempt(
        &self,
        record: &Record,
        request: &mut IssueRequest<'_>,
    ) -> Result<Attempted, Failure> {
        let _permit = self.permit(record).await;
        if self
            .volumes
            .handle(&record.target)
            .forget_if_gone()
            .await
            .map_err(write_failed)?
        {
            return Ok(Attempted::Done);
        }
        if is_due(record) {
            return self.renew(record, request).await.map(|()| Attempted::Done);
        }
        // A Pod that drains needs only to stay valid, and its listeners may have gone already.
        if request.in_use_by.is_some_and(|pod| pod.is_deleting) {
            return Ok(Attempted::Done);
        }
        let answer = self.issuer.check(request, &record.revision).await;
        if let Ok(Freshness::Stale { by: Some(by) }) = answer
            && has_sub_path(record, request)
        {
            self.bring_restart_forward(record, by).await?;
        }
        match renewal::after_check(answer, record.renewal) {
            Step::Nothing => {}
            Step::Renew => self.renew(record, request).await?,
            Step::RestartBefore(by) => self.bring_restart_forward(record, by).await?,
            Step::Postpone(time) => {
                self.count("postponed");
                return Ok(Attempted::Postponed(time));
            }
            Step::Retry(cause) => return Err(cause),
        }
        Ok(Attempted::Done)
    }

    /// Waits for a renewal permit. Namespaces take turns, and within each the nearest expiry goes
    /// first.
    async fn permit(&self, record: &Record) -> Permit {
        let (namespace, expiry) = (
            &record.pod.namespace,
            record.times.expires_at.unwrap_or(Timestamp::MAX),
        );
        // Renewals go before mere checks.
        let rank = if is_due(record) {
            expiry.as_second()
        } else {
            i64::MAX
        };
        let warn_if_slow = async {
            tokio::time::sleep(LONG_WAIT).await;
            if is_due(record) && self.issuer.recent_outage().is_none() {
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

    async fn renew(&self, old: &Record, request: &mut IssueRequest<'_>) -> Result<(), Failure> {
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
        let filling = filling?;
        let may_be_copy =
            old.times.renew_at.is_none() && matches!(issued.content.body, Body::Files(_));
        let new_names = filling.files.iter().map(|file| &file.name).collect();
        plan::check_no_file_goes(&Vec::from_iter(old.file_names()), &new_names, may_be_copy)?;
        // A Pod that was due for a restart still is, and its time may have been brought forward.
        let before = self
            .volumes
            .record(&old.target)
            .map_or(old.times, |it| it.times);
        record.times.restart_at = match has_sub_path(old, request) {
            true => sub_path::restart_after_renewal(&before, &record.times, clock::now()),
            false => before.restart_at,
        };
        let handle = self.volumes.handle(&old.target);
        let Filled::Done { overwritten: lost } =
            handle.renew(record, filling).await.map_err(write_failed)?
        else {
            return Ok(());
        };
        let is_last_resort = old.renewal == Renewal::Restart && old.is_whole();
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

    /// A `restart` volume or a `subPath` mount never sees a new bundle, so its Pod must go before a new
    /// CA signs.
    async fn bring_restart_forward(&self, record: &Record, by: Timestamp) -> Result<(), Failure> {
        let (now, jitter) = (clock::now(), fastrand::f64());
        let earlier = move |record: &Record| match record.renewal {
            Renewal::Restart => plan::restart_before(&record.times, by, now, jitter),
            Renewal::InPlace => plan::restart_alone_before(&record.times, by, now, jitter),
        };
        if earlier(record).is_none() {
            return Ok(());
        }
        // From the record as it is then: a publish may have changed it since this copy was taken.
        let amend = move |record: &mut Record| {
            if let Some(times) = earlier(record) {
                record.times = times;
            }
        };
        self.volumes
            .handle(&record.target)
            .amend(amend)
            .await
            .map_err(write_failed)?;
        let message =
            format!("the restart time is brought forward, because a new CA signs from {by:.0}");
        self.context.events.warn(
            &record.pod,
            &record.volume,
            &Notice::new(Reason::RestartHastened, message),
        );
        Ok(())
    }

    pub(super) fn report_failure(&self, record: &Record, cause: &Notice) {
        self.count("failed");
        let notice = renewal_failed(record, cause);
        self.watchdog
            .note_attempt(&record.target, Some(notice.clone()));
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

fn has_sub_path(record: &Record, request: &IssueRequest<'_>) -> bool {
    request
        .in_use_by
        .is_some_and(|pod| sub_path::container(record, pod).is_some())
}

fn write_failed(error: VolumeError) -> Failure {
    Some(error.notice())
}
