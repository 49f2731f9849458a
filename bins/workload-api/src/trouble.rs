//! Finds the SVIDs that have expired, are withdrawn or are not being renewed, for the watchdog.

use std::time::Duration;

use jiff::Timestamp;
use keyrail_node::watchdog::{self, Settings, Watchdog, Watched};
use keyrail_runtime::Metrics;
use keyrail_volume::{Notice, Reason};
use prometheus_client::metrics::gauge::Gauge;

use crate::{context::Context, identity::State, volumes::Volumes};

const SETTINGS: Settings = Settings {
    states: &[(Reason::IdentityWithdrawn, "withdrawn")],
    recovery: "its SVID is in order again",
    reworded_after: Duration::ZERO,
};
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// What the Pod's owner should hear of, if anything.
pub fn of(state: &State, now: Timestamp) -> Option<Notice> {
    // One failure may only have met a replica that was starting or stopping.
    let failure = state.failure.as_ref();
    let failure = failure.filter(|it| state.failures > 1 || !it.cause.is_transient());
    let Some(svid) = &state.svid else {
        let reason = if failure?.withdraws() {
            Reason::IdentityWithdrawn
        } else {
            Reason::RenewalFailed
        };
        return Some(Notice::new(
            reason,
            format_args!("it has no SVID: {}", failure?.cause),
        ));
    };
    let expiry = svid.expires_at();
    let cause = failure.map_or("its renewal waits its turn", |it| &it.cause.message);
    let is_overdue = watchdog::is_overdue(svid.renew_at, expiry, now);
    // An outage does no harm while there is time left. One that lasts makes the SVID overdue.
    let is_in_danger = now >= svid.renew_at && watchdog::expires_soon(expiry, now);
    let is_failing = failure.is_some_and(|it| is_in_danger || !it.cause.is_transient());
    let (reason, what) = if now >= expiry {
        (Reason::CertificateExpired, "expired")
    } else if is_failing {
        (Reason::RenewalFailed, "is not being renewed, and expires")
    } else if is_overdue {
        (Reason::RenewalOverdue, "is overdue, and expires")
    } else {
        return None;
    };
    Some(Notice::new(
        reason,
        format_args!("its SVID {what} at {expiry:.0}: {cause}"),
    ))
}

/// Keeps the Events and the metrics current. It never ends.
pub async fn watch(context: &Context, volumes: &Volumes, metrics: &Metrics) {
    let watchdog = Watchdog::new(metrics, SETTINGS);
    let sockets: Gauge = metrics.add(
        "sockets",
        "Volumes whose sockets are served",
        Gauge::default(),
    );
    loop {
        let (all, node) = (volumes.identities(), &context.node);
        let is_running = |pod| node.pods.cached(pod).is_none_or(|it| !it.is_finished);
        let running = all.iter().filter(|it| is_running(&it.pod));
        let watched = running.map(|identity| Watched {
            pod: &identity.pod,
            volume: &identity.volume,
            trouble: of(&identity.state.borrow(), Timestamp::now()),
            is_failing: false,
        });
        watchdog.report(&node.events, watched);
        sockets.set(all.len().try_into().unwrap_or(i64::MAX));
        drop(all);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use keyrail_node::issuer::NotServed;
    use keyrail_volume::Reason::{KeyrailUnavailable, NotAllowed, WaitingForClass};

    use super::*;
    use crate::svid::tests::{at, svid};

    #[test]
    fn no_svid_runs_out_in_silence_and_a_blip_makes_no_noise() {
        for (has_svid, failures, now, reason) in [
            (true, &[][..], 60, None),
            (true, &[], 76, Some(Reason::RenewalOverdue)),
            (true, &[], 100, Some(Reason::CertificateExpired)),
            (true, &[KeyrailUnavailable], 60, None),
            (true, &[KeyrailUnavailable; 2], 10, None),
            (
                true,
                &[KeyrailUnavailable; 2],
                60,
                Some(Reason::RenewalFailed),
            ),
            (true, &[WaitingForClass], 10, Some(Reason::RenewalFailed)),
            (
                true,
                &[WaitingForClass],
                100,
                Some(Reason::CertificateExpired),
            ),
            (true, &[NotAllowed], 10, Some(Reason::IdentityWithdrawn)),
            (false, &[], 0, None),
            (
                false,
                &[KeyrailUnavailable; 2],
                0,
                Some(Reason::RenewalFailed),
            ),
        ] {
            let mut state = State {
                svid: has_svid.then(svid),
                ..State::default()
            };
            for reason in failures {
                state.fail(NotServed::Waiting(Notice::new(*reason, "why")).into());
            }
            let trouble = of(&state, at(now));
            assert_eq!(
                trouble.as_ref().map(|it| &*it.reason),
                reason.map(Reason::name),
                "{failures:?} at {now}"
            );
            assert!(trouble.is_none_or(|it| failures.is_empty() || it.message.ends_with("why")));
        }
    }
}
