//! Reports running Pods whose SVIDs have expired, are withdrawn or are not being renewed.
//!
//! It is a task of its own, so that this also works when a renewal is stuck.

use std::{collections::HashSet, time::Duration};

use jiff::Timestamp;
use keyrail_api::summary::TROUBLE_METRIC;
use keyrail_runtime::Metrics;
use keyrail_volume::{Notice, Reason};
use prometheus_client::metrics::{family::Family, gauge::Gauge};

use crate::{context::Context, identity::State, volumes::Volumes};

/// Each Event reason, with its `state` label in the metric.
const STATES: [(Reason, &str); 4] = [
    (Reason::CertificateExpired, "expired"),
    (Reason::RenewalOverdue, "overdue"),
    (Reason::RenewalFailed, "failing"),
    (Reason::IdentityWithdrawn, "withdrawn"),
];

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
    let is_overdue = now >= svid.renew_at + expiry.duration_since(svid.renew_at) / 2;
    // An outage does no harm while only a check has to wait for it.
    let is_failing = failure.is_some_and(|it| now >= svid.renew_at || !it.cause.is_transient());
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
    let counts = metrics.add(
        TROUBLE_METRIC,
        "Running Pods' certificates that need attention, by state",
        Family::<[(&str, &str); 1], Gauge>::default(),
    );
    let sockets: Gauge = metrics.add(
        "sockets",
        "Volumes whose sockets are served",
        Gauge::default(),
    );
    let mut troubled = HashSet::new();
    loop {
        let (all, before) = (volumes.identities(), std::mem::take(&mut troubled));
        let mut reasons = Vec::new();
        let is_running = |pod| {
            context
                .node
                .pods
                .cached(pod)
                .is_none_or(|it| !it.is_finished)
        };
        for identity in all.iter().filter(|it| is_running(&it.pod)) {
            let (pod, volume) = (&identity.pod, &identity.volume);
            let (key, trouble) = (
                (pod.uid.clone(), volume.clone()),
                of(&identity.state.borrow(), Timestamp::now()),
            );
            if let Some(trouble) = trouble {
                identity.warn(&trouble);
                reasons.push(trouble.reason);
                troubled.insert(key);
            } else if before.contains(&key) {
                let notice = Notice::new(Reason::VolumeRecovered, "its SVID is in order again");
                context.node.events.inform_of_recovery(pod, volume, &notice);
            }
        }
        let number = |count: usize| i64::try_from(count).unwrap_or(i64::MAX);
        for (reason, state) in STATES {
            let count = reasons.iter().filter(|it| *it == reason.name()).count();
            counts.get_or_create(&[("state", state)]).set(number(count));
        }
        sockets.set(number(all.len()));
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
            (true, &[], 75, Some(Reason::RenewalOverdue)),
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
