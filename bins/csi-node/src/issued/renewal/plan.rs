//! What a renewal may do to a Pod's restart time and files. Time and chance are passed in.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};
use keyrail_messages::issue::Times;
use keyrail_volume::{FileRole, Notice, Reason, file_name::FileName, options::Format};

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
            Reason::BackendChanged,
            format_args!(
                "its class no longer gives {name}: restore the class's backend, or restart the Pod"
            ),
        )),
    }
}

#[cfg(test)]
mod tests;
