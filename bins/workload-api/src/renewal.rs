//! Gets a volume's X.509-SVID, and replaces it when it is due or its class gives something new.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_bus::TraceId;
use keyrail_messages::issue::Times;
use keyrail_node::{
    issuer::{Freshness, NotServed, Patience, SvidRequest},
    renewal::{Attempted, Held, Renewable, Schedule},
};
use keyrail_volume::Notice;

use crate::{
    identity::{Identity, State},
    svid::Svid,
};

/// In case the notification of a change was lost.
pub const CHECK_EVERY: Duration = Duration::from_secs(300);

/// What the issuer has said.
enum Answer {
    Issued(Arc<Svid>),
    Unchanged,
    /// The issuers are busy for this long.
    Postponed(Duration),
}

struct Socket<'a> {
    identity: &'a Identity,
    request: SvidRequest<'a>,
}

/// Runs until it is dropped. `is_in_use` is false for a volume whose Pod is yet to start.
pub async fn run(identity: Arc<Identity>, is_in_use: bool) {
    let mut request = SvidRequest::new(&identity.pod, &identity.volume);
    request.is_renewal = is_in_use;
    let schedule = Schedule {
        rounds: &identity.context.rounds,
        connections: identity.context.node.bus.connections(),
        namespace: &identity.pod.namespace,
        first_check: Duration::ZERO,
        patience: Patience::default(),
    };
    let identity = &*identity;
    schedule.keep_current(Socket { identity, request }).await;
}

impl Socket<'_> {
    fn valid_svid(&self) -> Option<Arc<Svid>> {
        self.identity.state.borrow().served(Timestamp::now()).ok()
    }
}

impl Renewable for Socket<'_> {
    type Facts = ();

    async fn facts(&mut self) -> Option<()> {
        Some(())
    }

    fn held(&self, (): &()) -> Held {
        let svid = self.valid_svid();
        Held {
            class: svid.as_ref().map(|it| it.class.clone()),
            times: Times {
                renew_at: svid.as_ref().map(|it| it.renew_at),
                expires_at: svid.map(|it| it.expires_at()),
                restart_at: None,
            },
            is_whole: true,
        }
    }

    async fn attempt(
        &mut self,
        (): &(),
        patience: &mut Patience,
    ) -> Result<Attempted, Option<Notice>> {
        let Identity { context, state, .. } = self.identity;
        self.request.patience = *patience;
        let span = tracing::info_span!("svid", trace = tracing::field::Empty);
        let answer = TraceId::follow(span, ask(self.identity, &mut self.request)).await;
        *patience = self.request.patience;
        let (label, outcome) = match answer {
            Ok(Answer::Issued(svid)) => {
                self.request.is_renewal = true;
                state.send_replace(State::holding(Some(svid)));
                ("issued", Ok(Attempted::Done))
            }
            Ok(Answer::Unchanged) => {
                state.send_modify(|state| *state = State::holding(state.svid.take()));
                ("unchanged", Ok(Attempted::Done))
            }
            Ok(Answer::Postponed(time)) => ("postponed", Ok(Attempted::Postponed(time))),
            Err(not_served) => {
                // `trouble` makes the Events, from this state.
                state.send_modify(|state| state.fail(not_served.into()));
                ("failed", Err(None))
            }
        };
        let attempts = &context.metrics.x509_svids;
        attempts.get_or_create(&[("outcome", label)]).inc();
        match self.valid_svid() {
            Some(_) => outcome,
            // A mount or a program waits, so only an overload slows the next attempt.
            None => Ok(Attempted::Postponed(self.request.retries.pause())),
        }
    }
}

async fn ask(identity: &Identity, request: &mut SvidRequest<'_>) -> Result<Answer, NotServed> {
    let (context, namespace) = (&identity.context, identity.pod.namespace.as_str());
    let held = identity.state.borrow().svid.clone();
    let _permit = match &held {
        Some(held) => {
            let queue = &context.node.limits.renewals;
            let permit = queue
                .acquire_ranked(namespace, held.expires_at().as_second())
                .await;
            if Timestamp::now() < held.renew_at {
                match context.issuer.check_svid(request, &held.revision).await? {
                    Freshness::Current => return Ok(Answer::Unchanged),
                    Freshness::Postponed(time) => return Ok(Answer::Postponed(time)),
                    Freshness::Stale { .. } => {}
                }
            }
            context.node.limits.renewal_rate.take(namespace).await;
            Some(permit)
        }
        None => None,
    };
    let (issued, key) = context.issuer.x509_svid(request).await?;
    issued
        .warnings
        .iter()
        .for_each(|warning| identity.warn(warning));
    let svid = Svid::new(issued, key, &context.bundles).map_err(NotServed::Refused)?;
    tracing::info!(pod = %identity.pod, volume = %identity.volume, id = %svid.id, expires = %svid.expires_at(), "got an SVID");
    Ok(Answer::Issued(Arc::new(svid)))
}
