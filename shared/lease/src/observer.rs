//! Whether a candidate may take a Lease.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use tokio::time::Instant;

use crate::LEASE_DURATION;

pub(crate) fn holder(lease: &Lease) -> Option<&String> {
    lease
        .spec
        .as_ref()?
        .holder_identity
        .as_ref()
        .filter(|holder| !holder.is_empty())
}

/// Times how long another holder's Lease has gone unchanged. The timestamps in it are never read,
/// since they come from another clock.
#[derive(Default)]
pub(crate) struct Observer {
    last: Option<Sighting>,
}

struct Sighting {
    /// `None` once the Lease has been deleted under its holder.
    version: Option<String>,
    expires: Instant,
}

impl Observer {
    pub(crate) fn may_take(
        &mut self,
        lease: Option<&Lease>,
        candidate: &str,
        now: Instant,
    ) -> bool {
        let is_free = match lease {
            Some(lease) => holder(lease).is_none_or(|holder| holder == candidate),
            // The holder of a deleted Lease works on until it notices.
            None => self.last.is_none(),
        };
        if is_free {
            self.last = None;
            return true;
        }
        let version = lease.and_then(|lease| lease.metadata.resource_version.clone());
        if let Some(last) = self.last.as_ref().filter(|last| last.version == version) {
            return now >= last.expires;
        }
        let seconds =
            lease.and_then(|lease| lease.spec.as_ref()?.lease_duration_seconds?.try_into().ok());
        self.last = Some(Sighting {
            version,
            expires: now + seconds.map_or(LEASE_DURATION, Duration::from_secs),
        });
        false
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::{
        api::coordination::v1::LeaseSpec, apimachinery::pkg::apis::meta::v1::MicroTime,
    };

    use super::*;

    /// Its holder's clock is decades behind.
    fn lease(holder: &str, version: u8) -> Option<Lease> {
        let mut lease = Lease::default();
        lease.metadata.resource_version = Some(version.to_string());
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(holder.to_owned()),
            lease_duration_seconds: Some(15),
            renew_time: Some(MicroTime(jiff::Timestamp::UNIX_EPOCH)),
            ..LeaseSpec::default()
        });
        Some(lease)
    }

    #[test]
    fn a_lease_is_taken_only_when_free_or_seen_unchanged_for_its_duration() {
        let start = Instant::now();
        for (story, sightings) in [
            ("never created", vec![(0, None, true)]),
            (
                "released",
                vec![(0, lease("a", 1), false), (1, lease("", 2), true)],
            ),
            (
                "ours, but the answer was lost",
                vec![(0, lease("me", 1), true)],
            ),
            (
                "abandoned",
                vec![
                    (0, lease("a", 1), false),
                    (14, lease("a", 1), false),
                    (15, lease("a", 1), true),
                ],
            ),
            (
                "renewed",
                vec![
                    (0, lease("a", 1), false),
                    (99, lease("a", 2), false),
                    (113, lease("a", 2), false),
                ],
            ),
            (
                "deleted",
                vec![
                    (0, lease("a", 1), false),
                    (1, None, false),
                    (15, None, false),
                    (16, None, true),
                ],
            ),
        ] {
            let mut observer = Observer::default();
            for (second, lease, may_take) in sightings {
                let now = start + Duration::from_secs(second);
                assert_eq!(
                    observer.may_take(lease.as_ref(), "me", now),
                    may_take,
                    "{story}, at {second}"
                );
            }
        }
    }
}
