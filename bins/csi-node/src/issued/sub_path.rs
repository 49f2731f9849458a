//! A container that mounts a file by `subPath` keeps that file, whatever is swapped in later. So an
//! `in-place` volume that is mounted so needs a restart after all. These are pure rules.

use jiff::{SignedDuration, Timestamp};
use keyrail_api::pod::{Container, PodFacts};
use keyrail_messages::issue::Times;
use keyrail_volume::{Detail, Notice, Reason, options::Renewal};

use crate::volumes::Record;

/// A container that does not see the volume's renewals.
pub fn container<'a>(record: &Record, pod: &'a PodFacts) -> Option<&'a Container> {
    pod.sub_path_container(&record.volume)
        .filter(|_| record.renewal == Renewal::InPlace)
}

pub fn warning(container: &Container) -> Notice {
    let (name, fix) = (&container.name, "mount the whole volume");
    Notice::new(
        Reason::SubPathMount,
        format_args!(
            "container {name} mounts it by subPath and will never see new files, so the Pod must be restarted for each new certificate: {fix}"
        ),
    )
}

/// The restart time for a certificate that was signed for this mount: between its renewal and its
/// expiry.
pub fn first_restart(times: &Times) -> Option<Timestamp> {
    Some(halfway(times.renew_at?, times.expires_at?))
}

/// The restart time after a renewal from `old` to `new`.
///
/// A certificate that was not signed for this mount gets its time only now. An earlier restart would
/// have brought the same certificate again.
pub fn restart_after_renewal(old: &Times, new: &Times, now: Timestamp) -> Option<Timestamp> {
    let replaced = old.expires_at.filter(|_| old.expires_at != new.expires_at);
    old.restart_at
        .or(replaced.map(|expiry| halfway(now, expiry)))
}

/// Set while a container keeps old files beyond the Pod's restart time.
pub fn trouble(record: &Record, pod: &PodFacts, now: Timestamp) -> Option<Notice> {
    let container = container(record, pod).filter(|_| !pod.is_deleting)?;
    container.running_since_before(record.swap.as_ref()?.at)?;
    let due = record.times.restart_at.filter(|due| *due < now)?;
    Some(Notice::new(
        Reason::SubPathMount,
        format_args!(
            "container {} mounts it by subPath, and has had to restart since {due:.0} to get the new certificate: restart the Pod",
            container.name
        ),
    ).with(Detail::Overdue))
}

fn halfway(from: Timestamp, to: Timestamp) -> Timestamp {
    from + to.duration_since(from).max(SignedDuration::ZERO) / 2
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::issued::fixtures::{at, times};

    #[test]
    fn a_signed_certificate_has_a_restart_time_from_the_start() {
        assert_eq!(
            first_restart(&times(None, Some(60), Some(100))),
            Some(at(80))
        );
        assert_eq!(first_restart(&Times::default()), None);
    }

    #[test]
    fn another_certificate_gets_one_when_it_is_replaced() {
        for (kept, old, new, expected) in [
            (Some(80), Some(100), Some(200), Some(80)),
            (None, Some(100), Some(200), Some(75)),
            (None, Some(10), Some(200), Some(50)),
            (None, Some(100), Some(100), None),
            (None, None, None, None),
        ] {
            let restart =
                restart_after_renewal(&times(kept, None, old), &times(None, None, new), at(50));
            assert_eq!(restart, expected.map(at), "{kept:?} {old:?} {new:?}");
        }
    }
}
