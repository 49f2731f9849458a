//! When a volume is renewed or tried again, apart from any I/O. Time and chance are passed in.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use keyrail_messages::{
    follow::{Trust, TrustRevision},
    issue::Times,
};
use keyrail_runtime::Backoff;
use keyrail_volume::{
    Notice,
    options::{Password, Renewal},
};

use super::Held;
use crate::{
    classes::Sources,
    issuer::{Freshness, NotServed},
    watchdog::expires_soon,
};

pub(super) const RETRY: Backoff = Backoff {
    first: Duration::from_secs(1),
    longest: Duration::from_secs(60),
};

/// What follows from the issuer's answer to a check.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// The content is current. With what the check has brought.
    Keep {
        sources: Option<String>,
        password: Option<Password>,
    },
    /// The content is stale, and the Pod gets the new one when it restarts.
    AwaitRestart,
    /// The content is replaced now.
    Renew,
    /// The check failed. With the cause, if the Pod's owner should hear of it.
    Retry(Option<Notice>),
}

/// What follows from a class's trust.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TrustStep {
    Nothing,
    /// It goes beside the key and certificate that the volume has.
    Write,
    /// It does not verify the certificate.
    Renew,
}

/// Whether the volume has newer trust than its node, which then has yet to hear of it.
pub fn is_outdated(trust: &Trust, held: &Held) -> bool {
    let own = held.revision.signed.as_ref().map(|it| &it.trust);
    own.is_some_and(|own| trust.revision.would_undo(own))
}

pub fn on_trust(held: &Held, trust: &Trust) -> TrustStep {
    match &held.revision.signed {
        _ if held.renewal == Renewal::Restart => TrustStep::Nothing,
        _ if held
            .revision
            .signer()
            .is_some_and(|id| trust.ca(id).is_none()) =>
        {
            TrustStep::Renew
        }
        Some(signed) if signed.trust.digest != trust.revision.digest => TrustStep::Write,
        _ => TrustStep::Nothing,
    }
}

/// The volume's times, as a rotation changes them. Nothing is brought forward to before `since`.
pub fn times_under(held: &Held, trust: &Trust, since: Timestamp, chance: f64) -> Times {
    let earliest = since.max(trust.revision.as_of);
    match held.renewal {
        Renewal::InPlace => leaving_signer(held, trust, earliest, chance),
        Renewal::Restart => last_resort(held, trust, earliest),
    }
}

/// Should its Pod still be there shortly before a CA signs that it lacks, its files are renewed.
fn last_resort(held: &Held, trust: &Trust, earliest: Timestamp) -> Times {
    let signs = trust.first_unknown_signer(&held.revision.authorities, earliest);
    let is_too_late = |signs: &_| held.times.renew_at.is_none_or(|it| it > *signs);
    let due = signs
        .filter(|it| is_too_late(it) && !is_outdated(trust, held))
        .map(|it| earliest + it.duration_since(earliest).mul_f64(0.9));
    Times {
        renew_at: due.or(held.times.renew_at),
        ..held.times
    }
}

/// If its signer retires before it expires, or is replaced on demand, it is due soon after the
/// successor has begun to sign. That leaves time to replace a Pod that does not read the new files.
fn leaving_signer(held: &Held, trust: &Trust, earliest: Timestamp, chance: f64) -> Times {
    // An issuer that knew more has let the certificate last, as when a rotation is called off.
    let is_newer =
        |own: &TrustRevision| trust.revision.is_behind(own) && !own.is_behind(&trust.revision);
    let signed = held.revision.signed.as_ref();
    let signer = signed
        .filter(|it| !is_newer(&it.trust))
        .and_then(|it| it.signer.as_deref());
    let retires = signer.and_then(|id| trust.ca(id)).map(|ca| ca.retires);
    let Some((retires, expiry)) = retires.zip(held.times.expires_at) else {
        return held.times;
    };
    let successors = trust.cas.iter().filter(|ca| ca.retires > retires);
    let mut withdrawals = successors.clone().filter_map(|ca| ca.withdrawal);
    if expiry <= retires && withdrawals.all(|it| it.at != retires) {
        return held.times;
    }
    let signs_from = successors.map(|ca| ca.signs_from).min();
    let start = signs_from
        .filter(|it| *it < retires)
        .map_or(earliest, |it| it.max(earliest));
    let end = retires.min(expiry);
    let window = end.duration_since(start).max(SignedDuration::ZERO);
    // Clear of the start, since the issuer's clock may be behind.
    let due = start + window.mul_f64(0.05 + 0.2 * chance);
    Times {
        renew_at: Some(held.times.renew_at.map_or(due, |it| it.min(due))),
        expires_at: Some(end),
        ..held.times
    }
}

/// Whether only the issuer can tell if the content is current. `checked` are the sources that it
/// has last found it current with.
pub fn needs_check(held: &Held, checked: Option<&str>, sources: &Sources) -> bool {
    // No class's sources cover these. A Pod that restarts reads them anew by itself.
    let has_own_sources = held.has_listeners || held.has_password_secret;
    match sources {
        _ if has_own_sources && held.renewal == Renewal::InPlace => true,
        Sources::Unasked => false,
        Sources::Known(now) => checked.or(held.revision.sources.as_deref()) != Some(now),
        Sources::Faulty => true,
    }
}

/// Whether the content must be replaced without a check. `is_whole` is false after a write that was
/// cut off.
pub fn is_due(times: &Times, is_whole: bool, now: Timestamp) -> bool {
    !is_whole || times.renew_at.is_some_and(|time| time <= now)
}

/// The step that follows a check.
pub fn after_check(answer: Result<Freshness, NotServed>, held: &Held) -> Step {
    // Content with no schedule, such as a copy, would never be replaced otherwise. Of content that
    // another driver wrote, a check cannot tell whether it is stale.
    let has_no_schedule = held.times.renew_at.is_none() && !held.revision.digest.is_empty();
    match answer {
        Ok(Freshness::Current {
            sources, password, ..
        }) => Step::Keep { sources, password },
        Ok(Freshness::Stale) if held.renewal == Renewal::InPlace || has_no_schedule => Step::Renew,
        Ok(Freshness::Stale) | Err(NotServed::PodIsDeleting) => Step::AwaitRestart,
        // Its source has gone, which is worth knowing before the files expire or the Pod is evicted.
        Err(NotServed::Waiting(cause) | NotServed::Refused(cause)) if !cause.is_transient() => {
            Step::Retry(Some(cause))
        }
        Ok(Freshness::Postponed) | Err(_) => Step::Retry(None),
    }
}

/// The time until the next attempt after a failure. It leaves several more before the files expire.
pub(super) fn pause(times: &Times, failures: u32, now: Timestamp, chance: f64) -> Duration {
    let left = times
        .expires_at
        .and_then(|time| Duration::try_from(time.duration_since(now)).ok());
    let longest = left.map_or(RETRY.longest, |left| {
        (left / 4).clamp(RETRY.first / 2, RETRY.longest)
    });
    Backoff { longest, ..RETRY }.jittered(failures, chance)
}

/// Whether the content is unusable, or is due and about to expire.
pub fn is_in_danger(held: &Held, now: Timestamp) -> bool {
    let is_short = held.times.expires_at.is_none_or(|it| expires_soon(it, now));
    !held.is_whole || (is_short && is_due(&held.times, true, now))
}

/// One failure may only have met a replica that was starting or stopping. Content that is in no
/// danger can wait, so its owner hears of an outage only after about two minutes.
pub(super) fn is_worth_an_event(cause: &Notice, failures: u32, is_in_danger: bool) -> bool {
    !cause.is_transient() || failures > if is_in_danger { 1 } else { 7 }
}

#[cfg(test)]
mod tests;
