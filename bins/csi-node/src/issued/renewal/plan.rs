//! The decisions of a renewal, apart from its I/O. Time and chance are passed in.

use std::{collections::HashSet, time::Duration};

use jiff::{SignedDuration, Timestamp};
use keyrail_messages::issue::Times;
use keyrail_node::issuer::{Freshness, NotServed};
use keyrail_volume::{
    FileRole, Notice,
    file_name::FileName,
    options::{Format, Renewal},
};

pub const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);

/// What follows from the issuer's answer to a check.
#[derive(Debug, PartialEq)]
pub enum Step {
    Nothing,
    Renew,
    /// A new CA signs from then on, and the Pod will only trust it after a restart.
    RestartBefore(Timestamp),
    /// With the cause, if the Pod's owner should hear of it.
    Retry(Option<Notice>),
}

/// `is_whole` is false after a write that was cut off.
pub fn is_due(times: &Times, is_whole: bool, now: Timestamp) -> bool {
    !is_whole || times.renew_at.is_some_and(|time| time <= now)
}

pub fn after_check(answer: Result<Freshness, NotServed>, renewal: Renewal) -> Step {
    match (answer, renewal) {
        (Ok(Freshness::Stale { .. }), Renewal::InPlace) => Step::Renew,
        (Ok(Freshness::Stale { by: Some(by) }), Renewal::Restart) => Step::RestartBefore(by),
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

/// The times with which a Pod is gone before `by`, or `None` if it will be anyway.
///
/// `chance`, from 0 to 1, spreads the restarts, so that a cluster's Pods do not all go together.
pub fn restart_before(times: &Times, by: Timestamp, now: Timestamp, chance: f64) -> Option<Times> {
    if times.renew_at.is_some_and(|time| time <= by) {
        return None;
    }
    let after = |share: f64| {
        now + by
            .duration_since(now)
            .max(SignedDuration::ZERO)
            .mul_f64(share)
    };
    let restart_at = after(chance * 0.6).min(times.restart_at.unwrap_or(Timestamp::MAX));
    Some(Times {
        restart_at: Some(restart_at),
        renew_at: Some(after(0.9)),
        ..*times
    })
}

/// Like [`restart_before`], for a volume whose files are still renewed in place.
pub fn restart_alone_before(
    times: &Times,
    by: Timestamp,
    now: Timestamp,
    chance: f64,
) -> Option<Times> {
    if times.restart_at.is_some_and(|time| time <= by) {
        return None;
    }
    let earlier = restart_before(&Times::default(), by, now, chance)?;
    Some(Times {
        restart_at: earlier.restart_at,
        ..*times
    })
}

/// The time until the next attempt. Failures back off, but leave several more attempts before the
/// files expire.
pub fn pause(
    check_every: Duration,
    times: &Times,
    failures: u32,
    now: Timestamp,
    chance: f64,
) -> Duration {
    let left = times
        .expires_at
        .and_then(|time| Duration::try_from(time.duration_since(now)).ok());
    let longest = left.map_or(LAST_RETRY, |left| {
        (left / 4).clamp(FIRST_RETRY / 2, LAST_RETRY)
    });
    let pause = match failures {
        0 => check_every,
        _ => (FIRST_RETRY * (1 << (failures - 1).min(8))).min(longest),
    };
    pause.mul_f64(1.0 - chance / 4.0)
}

/// One failure may only have met a replica that was starting or stopping.
pub fn is_worth_an_event(cause: &Notice, failures: u32) -> bool {
    failures > 1 || !cause.is_transient()
}

/// Refuses a renewal that would take a file from a running Pod, which means that its class has
/// another backend now.
///
/// The exception is a copy of a Secret: a key that is taken out of the Secret leaves the copies
/// too. `may_be_copy` says that the old content had no renewal time, and that the new one is
/// finished files.
pub fn check_no_file_goes(
    old: &[&FileName],
    new: &HashSet<&FileName>,
    may_be_copy: bool,
) -> Result<(), Notice> {
    let usual = |format: Format, role| format.file_name(role).map(FileName::known);
    // Only its name tells a keytab from a copy.
    let is_copy = may_be_copy
        && usual(Format::Kerberos, FileRole::Key)
            .is_none_or(|keytab| old.contains(&&keytab) == new.contains(&keytab));
    // cert-manager leaves `ca.crt` out for an issuer that gives no CA.
    let optional = usual(Format::TlsPem, FileRole::Public);
    match old
        .iter()
        .find(|name| !is_copy && !new.contains(*name) && Some(**name) != optional.as_ref())
    {
        None => Ok(()),
        Some(name) => Err(Notice::new(
            "BackendChanged",
            format_args!(
                "its class no longer gives {name}: restore the class's backend, or restart the Pod"
            ),
        )),
    }
}

#[cfg(test)]
mod tests;
