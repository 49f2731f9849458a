//! Gets a volume's X.509-SVID, and keeps it and its bundles current.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_bus::TraceId;
use keyrail_fair::Permit;
use keyrail_messages::{follow::Trust, issue::Times};
use keyrail_node::{
    issuer::{Check, Freshness, NotServed, SvidRequest},
    renewal::{self, Failure, Held, Renewable},
};
use keyrail_volume::{Notice, options::Password};

use crate::{
    identity::{Identity, State},
    svid::Svid,
};

/// In case the notification of a change was lost.
pub const CHECK_EVERY: Duration = Duration::from_secs(300);

struct Socket<'a> {
    identity: &'a Identity,
    request: SvidRequest<'a>,
}

/// Runs until it is dropped. `is_in_use` is false for a volume whose Pod is yet to start.
pub async fn run(identity: Arc<Identity>, is_in_use: bool) {
    let identity = &*identity;
    let Identity {
        context,
        pod,
        volume,
        ..
    } = identity;
    let mut request = SvidRequest::new(pod, volume);
    request.is_renewal = is_in_use;
    let socket = Socket { identity, request };
    renewal::keep_current(&context.issuer.classes, pod, volume, socket).await;
}

impl Socket<'_> {
    /// It may have expired.
    fn last_svid(&self) -> Option<Arc<Svid>> {
        self.identity.state.borrow().svid.clone()
    }

    fn valid_svid(&self) -> Option<Arc<Svid>> {
        self.identity.state.borrow().served(Timestamp::now()).ok()
    }

    async fn permit(&self, held: &Svid) -> Permit {
        let Identity { context, pod, .. } = self.identity;
        let (queue, rank) = (&context.node.limits.renewals, held.expires_at().as_second());
        queue.acquire_ranked(pod.namespace.as_str(), rank).await
    }

    async fn next_svid(&mut self) -> Result<Svid, NotServed> {
        let Identity {
            context,
            pod,
            volume,
            ..
        } = self.identity;
        let mut _permit = None;
        if let Some(held) = self.last_svid() {
            _permit = Some(self.permit(&held).await);
            let rate = &context.node.limits.renewal_rate;
            rate.take(pod.namespace.as_str()).await;
        }
        let (issued, key) = context.issuer.x509_svid(&mut self.request).await?;
        for warning in &issued.warnings {
            self.identity.warn(warning);
        }
        let svid = Svid::new(issued, key, &context.bundles).map_err(NotServed::Refused)?;
        tracing::info!(%pod, %volume, id = %svid.id, expires = %svid.expires_at(), "got an SVID");
        Ok(svid)
    }

    /// `trouble` makes the Events, from the state.
    fn fail(&self, not_served: NotServed) -> Failure {
        let state = &self.identity.state;
        state.send_modify(|state| state.fail(not_served.into()));
        self.count("failed");
        None
    }

    fn count(&self, outcome: &'static str) {
        let attempts = &self.identity.context.metrics.x509_svids;
        attempts.get_or_create(&[("outcome", outcome)]).inc();
    }
}

fn span() -> tracing::Span {
    tracing::info_span!("svid", trace = tracing::field::Empty)
}

impl Renewable for Socket<'_> {
    type Facts = ();

    async fn facts(&mut self) -> Option<()> {
        Some(())
    }

    fn held(&self, (): &()) -> Held {
        let Some(svid) = self.valid_svid() else {
            return Held::new(None, Times::default(), Default::default());
        };
        let times = Times {
            renew_at: Some(svid.renew_at),
            expires_at: Some(svid.expires_at()),
            restart_at: None,
        };
        let revision = svid.revision.certificate.clone();
        Held::new(Some(svid.class.clone()), times, revision)
    }

    async fn check(&mut self, (): &(), check: Check<'_>) -> Result<Freshness, NotServed> {
        let Some(held) = self.last_svid() else {
            return Ok(Freshness::Stale);
        };
        let (_permit, issuer) = (self.permit(&held).await, &self.identity.context.issuer);
        let asking = issuer.check_svid(&mut self.request, check, &held.revision);
        let answer = TraceId::follow(span(), asking).await;
        match &answer {
            Ok(Freshness::Current { .. }) => self.count("unchanged"),
            Ok(Freshness::Postponed) => self.count("postponed"),
            Ok(Freshness::Stale) => {}
            Err(not_served) => drop(self.fail(not_served.clone())),
        }
        answer
    }

    async fn renew(&mut self, (): &()) -> Result<(), Failure> {
        let svid = TraceId::follow(span(), self.next_svid()).await;
        let svid = svid.map_err(|not_served| self.fail(not_served))?;
        self.request.is_renewal = true;
        let state = State::holding(Some(Arc::new(svid)));
        self.identity.state.send_replace(state);
        self.count("issued");
        Ok(())
    }

    async fn replace_trust(
        &mut self,
        (): &(),
        trust: &Trust,
        _: Option<Password>,
    ) -> Result<(), Failure> {
        let shared = &self.identity.context.bundles;
        let Some(svid) = self.last_svid().and_then(|it| it.with_trust(trust, shared)) else {
            return self.renew(&()).await;
        };
        let state = &self.identity.state;
        state.send_modify(|state| state.svid = Some(Arc::new(svid)));
        for warning in &trust.warnings {
            self.identity.warn(warning);
        }
        self.count("new_trust");
        Ok(())
    }

    fn report(&self, (): &(), outcome: Result<(), &Notice>) {
        self.identity.state.send_if_modified(|state| {
            let has_recovered = outcome.is_ok() && state.failure.is_some();
            if has_recovered {
                *state = State::holding(state.svid.take());
            }
            has_recovered
        });
    }

    /// Without an SVID, a mount or a program waits, so only an overload slows the next attempt.
    fn short_pause(&self) -> Option<Duration> {
        let is_waiting = self.valid_svid().is_none();
        is_waiting.then(|| self.request.retries.pause())
    }
}
