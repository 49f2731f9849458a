//! When a volume is renewed or tried again, apart from any I/O. Time and chance are passed in.

use std::time::Duration;

use jiff::Timestamp;
use keyrail_messages::issue::Times;
use keyrail_runtime::Backoff;
use keyrail_volume::{Notice, options::Renewal};

use crate::issuer::{Freshness, NotServed};

pub(super) const RETRY: Backoff = Backoff {
    first: Duration::from_secs(1),
    longest: Duration::from_secs(60),
};

/// What follows from the issuer's answer to a check.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// The content stays.
    Nothing,
    /// The content is replaced now.
    Renew,
    /// A new CA signs from then on, and the Pod will only trust it after a restart.
    RestartBefore(Timestamp),
    /// The issuers are busy, and the check is made again after this time.
    Postpone(Duration),
    /// The check failed. With the cause, if the Pod's owner should hear of it.
    Retry(Option<Notice>),
}

/// Whether the content must be replaced without a check. `is_whole` is false after a write that was
/// cut off.
pub fn is_due(times: &Times, is_whole: bool, now: Timestamp) -> bool {
    !is_whole || times.renew_at.is_some_and(|time| time <= now)
}

/// The step that follows a check of a volume that is renewed in this way.
pub fn after_check(answer: Result<Freshness, NotServed>, renewal: Renewal) -> Step {
    match (answer, renewal) {
        (Ok(Freshness::Stale { .. }), Renewal::InPlace) => Step::Renew,
        (Ok(Freshness::Stale { by: Some(by) }), Renewal::Restart) => Step::RestartBefore(by),
        (Ok(Freshness::Postponed(time)), _) => Step::Postpone(time),
        (Ok(_) | Err(NotServed::PodIsDeleting), _) => Step::Nothing,
        // Its source has gone, which is worth knowing before the files expire.
        (Err(NotServed::Waiting(cause) | NotServed::Refused(cause)), Renewal::InPlace)
            if !cause.is_transient() =>
        {
            Step::Retry(Some(cause))
        }
        (Err(_), _) => Step::Retry(None),
    }
}

/// The time until the next attempt. Failures back off, but leave several more attempts before the
/// files expire.
pub(super) fn pause(
    until_round: Duration,
    times: &Times,
    failures: u32,
    now: Timestamp,
    chance: f64,
) -> Duration {
    let left = times
        .expires_at
        .and_then(|time| Duration::try_from(time.duration_since(now)).ok());
    let longest = left.map_or(RETRY.longest, |left| {
        (left / 4).clamp(RETRY.first / 2, RETRY.longest)
    });
    match failures {
        0 => until_round,
        _ => Backoff { longest, ..RETRY }.jittered(failures, chance),
    }
}

/// One failure may only have met a replica that was starting or stopping. Content that is not due
/// is in no danger, so its owner hears of an outage only after about two minutes.
pub(super) fn is_worth_an_event(cause: &Notice, failures: u32, is_due: bool) -> bool {
    !cause.is_transient() || failures > if is_due { 1 } else { 7 }
}

#[cfg(test)]
mod tests {
    use keyrail_volume::Reason;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn times(renew_at: Option<i64>, expires_at: Option<i64>) -> Times {
        Times {
            restart_at: None,
            renew_at: renew_at.map(at),
            expires_at: expires_at.map(at),
        }
    }

    #[test]
    fn a_volume_is_due_at_its_time_or_after_a_write_that_was_cut_off() {
        for (renew_at, is_whole, expected) in [
            (Some(101), true, false),
            (Some(100), true, true),
            (None, true, false),
            (None, false, true),
        ] {
            assert_eq!(
                is_due(&times(renew_at, None), is_whole, at(100)),
                expected,
                "{renew_at:?} {is_whole}"
            );
        }
    }

    #[test]
    fn a_change_renews_a_volume_in_place_and_restarts_a_pod_only_for_a_new_ca() {
        let gone = || Notice::new(Reason::WaitingForClass, "it is gone");
        let stale = |by: Option<i64>| Ok(Freshness::Stale { by: by.map(at) });
        for (answer, renewal, expected) in [
            (Ok(Freshness::Current), Renewal::InPlace, Step::Nothing),
            (
                Ok(Freshness::Postponed(RETRY.first)),
                Renewal::Restart,
                Step::Postpone(RETRY.first),
            ),
            (stale(None), Renewal::InPlace, Step::Renew),
            (stale(Some(50)), Renewal::InPlace, Step::Renew),
            (stale(None), Renewal::Restart, Step::Nothing),
            (
                stale(Some(50)),
                Renewal::Restart,
                Step::RestartBefore(at(50)),
            ),
            (
                Err(NotServed::PodIsDeleting),
                Renewal::InPlace,
                Step::Nothing,
            ),
            (
                Err(NotServed::Waiting(gone())),
                Renewal::InPlace,
                Step::Retry(Some(gone())),
            ),
            (
                Err(NotServed::Refused(gone())),
                Renewal::Restart,
                Step::Retry(None),
            ),
            (
                Err(NotServed::Waiting(Notice::new(Reason::Throttled, ""))),
                Renewal::InPlace,
                Step::Retry(None),
            ),
        ] {
            let case = format!("{answer:?} {renewal:?}");
            assert_eq!(after_check(answer, renewal), expected, "{case}");
        }
    }

    #[test]
    fn failures_back_off_but_leave_several_attempts_before_the_expiry() {
        for (failures, expires_at, chance, millis) in [
            (0, Some(8), 0.0, 300_000),
            (0, None, 1.0, 300_000),
            (1, None, 1.0, 750),
            (1, None, 0.0, 1000),
            (4, Some(86_400), 0.0, 8000),
            (u32::MAX, Some(86_400), 0.0, 60_000),
            (9, Some(8), 0.0, 2000),
            (9, Some(1), 0.0, 500),
            (9, Some(-1), 0.0, 60_000),
        ] {
            let paused = pause(
                Duration::from_secs(300),
                &times(None, expires_at),
                failures,
                at(0),
                chance,
            );
            assert_eq!(
                paused,
                Duration::from_millis(millis),
                "{failures} failures, expiry at {expires_at:?}"
            );
        }
    }

    #[test]
    fn a_short_outage_goes_without_an_event() {
        for (reason, failures, is_due, expected) in [
            (Reason::KeyrailUnavailable, 1, true, false),
            (Reason::KeyrailUnavailable, 2, true, true),
            (Reason::KeyrailUnavailable, 7, false, false),
            (Reason::KeyrailUnavailable, 8, false, true),
            (Reason::CaLost, 1, false, true),
        ] {
            assert_eq!(
                is_worth_an_event(&Notice::new(reason, ""), failures, is_due),
                expected,
                "{reason:?} {failures}"
            );
        }
    }
}
