//! Gets a volume's X.509-SVID, and replaces it when it is due or its class gives something new.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_bus::TraceId;
use keyrail_node::issuer::{Freshness, NotServed, Patience, SvidRequest};
use tokio::time::sleep;

use crate::{
    identity::{Identity, State},
    svid::Svid,
};

/// In case the notification of a change was lost.
pub const CHECK_EVERY: Duration = Duration::from_secs(300);
/// Also bounds the renewals of a node whose clock is ahead of the issuer's.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// An attempt that did not fail.
enum Attempted {
    Issued(Arc<Svid>),
    Unchanged,
    /// The issuers are busy for this long.
    Postponed(Duration),
}

/// Runs until it is dropped. `is_in_use` is false for a volume whose Pod is yet to start.
pub async fn run(identity: Arc<Identity>, is_in_use: bool) {
    let context = &identity.context;
    let mut request = SvidRequest::new(&identity.pod, &identity.volume);
    request.is_renewal = is_in_use;
    let (mut changes, mut connections) = (context.rounds.changes(), context.node.bus.connections());
    loop {
        let span = tracing::info_span!("svid", trace = tracing::field::Empty);
        // On the heap, so that a volume at rest does not hold the room for it.
        let outcome = Box::pin(TraceId::follow(span, attempt(&identity, &mut request))).await;
        let (label, postponed) = match &outcome {
            Ok(Attempted::Issued(_)) => ("issued", None),
            Ok(Attempted::Unchanged) => ("unchanged", None),
            Ok(Attempted::Postponed(time)) => ("postponed", Some(*time)),
            Err(_) => ("failed", None),
        };
        context
            .metrics
            .x509_svids
            .get_or_create(&[("outcome", label)])
            .inc();
        if outcome.is_ok() && postponed.is_none() {
            request.patience = Patience::default();
        }
        identity.state.send_modify(|state| {
            let svid = match outcome {
                Ok(Attempted::Issued(svid)) => Some(svid),
                Ok(Attempted::Unchanged) => state.svid.take(),
                Ok(Attempted::Postponed(_)) => return,
                Err(not_served) => return state.fail(not_served.into()),
            };
            *state = State {
                svid,
                ..State::default()
            };
        });

        let state = identity.state.borrow().clone();
        request.is_renewal |= state.svid.is_some();
        let pause = pause(
            &state,
            request.backoff.pause(),
            postponed.unwrap_or_else(|| context.rounds.until_next()),
            Timestamp::now(),
            fastrand::f64(),
        );
        // Without an SVID, any class may be the volume's.
        let class = state.svid.as_ref().map(|svid| &svid.class);
        tokio::select! {
            () = sleep(pause) => {}
            () = changes.of(class, &identity.pod.namespace) => {}
            // Notifications may have been missed.
            Ok(()) = connections.changed() => {}
        }
    }
}

async fn attempt(
    identity: &Identity,
    request: &mut SvidRequest<'_>,
) -> Result<Attempted, NotServed> {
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
                    Freshness::Current => return Ok(Attempted::Unchanged),
                    Freshness::Postponed(time) => return Ok(Attempted::Postponed(time)),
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
    Ok(Attempted::Issued(Arc::new(svid)))
}

/// The time until the next attempt. `retry` is the bus's pause, and `chance` is from 0 to 1.
fn pause(
    state: &State,
    retry: Duration,
    until_round: Duration,
    now: Timestamp,
    chance: f64,
) -> Duration {
    let until = |time: Timestamp| Duration::try_from(time.duration_since(now)).unwrap_or_default();
    let spread = |time: Duration| time.mul_f64(1.0 - chance / 4.0);
    let pause = match (&state.svid, state.failures) {
        (Some(svid), 0) => until(svid.renew_at).min(until_round),
        // Failures back off, but leave several more attempts before the SVID expires.
        (Some(svid), failures) if now < svid.expires_at() => {
            let backoff = (retry * (1 << (failures - 1).min(8))).min(LONGEST_RETRY);
            spread(backoff.min(until(svid.expires_at()) / 4))
        }
        _ => retry,
    };
    pause.max(SHORTEST_PAUSE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::svid::tests::{at, svid};

    #[test]
    fn the_next_attempt_is_at_the_renewal_or_sooner_after_a_failure() {
        for (has_svid, failures, now, seconds) in [
            (true, 0, 10, 40),
            (true, 0, -1000, 300),
            (true, 0, 70, 1),
            (true, 1, 50, 2),
            (true, 3, 50, 8),
            (true, u32::MAX, -1000, 30),
            (true, 9, 80, 5),
            (true, 9, 100, 2),
            (false, 9, 0, 2),
        ] {
            let state = State {
                svid: has_svid.then(svid),
                failure: None,
                failures,
            };
            let pause = pause(&state, Duration::from_secs(2), CHECK_EVERY, at(now), 0.0);
            assert_eq!(
                pause,
                Duration::from_secs(seconds),
                "{failures} failures at {now}"
            );
        }
    }
}
