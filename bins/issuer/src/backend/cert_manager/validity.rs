//! When a volume with a certificate from cert-manager is due. An issuer may grant any lifetime, so
//! only the real one counts.

use jiff::{SignedDuration, Timestamp};
use keyrail_messages::issue::Times;
use keyrail_volume::options::Renewal;

/// So that a certificate that is about to expire is not fetched without pause.
const SOONEST_RETRY: SignedDuration = SignedDuration::from_secs(1);

pub struct Validity {
    /// When cert-manager means to replace it.
    replaced: Timestamp,
    pub expires: Timestamp,
}

fn between(from: Timestamp, to: Timestamp, sixths: i32) -> Timestamp {
    from.checked_add(to.duration_since(from) / 6 * sixths)
        .unwrap_or(to)
}

impl Validity {
    pub fn new(starts: Timestamp, replaced: Option<Timestamp>, expires: Timestamp) -> Self {
        Self {
            replaced: replaced
                .filter(|time| *time < expires)
                .unwrap_or(between(starts, expires, 4)),
            expires,
        }
    }

    pub fn is_overdue(&self, now: Timestamp) -> bool {
        now >= between(self.replaced, self.expires, 3)
    }

    /// Both times come after cert-manager's renewal: a Pod restarted before it would get the same
    /// certificate again. A volume that is renewed in place normally hears of the new one long
    /// before.
    pub fn times(&self, renewal: Renewal, now: Timestamp) -> Times {
        let after = |sixths| between(self.replaced.max(now), self.expires, sixths);
        let (restart_at, renew_at) = match renewal {
            Renewal::InPlace => (None, after(3)),
            Renewal::Restart => (Some(after(3)), after(5)),
        };
        Times {
            restart_at,
            renew_at: Some(renew_at.max(now + SOONEST_RETRY)),
            expires_at: Some(self.expires),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn hour(hours: i64) -> Timestamp {
        Timestamp::from_second(hours * 3600).unwrap()
    }

    #[test]
    fn a_day_is_renewed_after_16_hours_and_its_pod_restarted_after_20() {
        let validity = Validity::new(hour(0), None, hour(24));
        assert_eq!(
            validity.times(Renewal::Restart, hour(1)).restart_at,
            Some(hour(20))
        );
        assert_eq!(validity.times(Renewal::InPlace, hour(1)).restart_at, None);
        assert!(!validity.is_overdue(hour(19)) && validity.is_overdue(hour(20)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_restart_is_after_now_and_the_renewal_and_before_the_end(now in 0..99_i64, replaced in prop::option::of(-50..200_i64)) {
            let validity = Validity::new(hour(0), replaced.map(hour), hour(100));
            let times = validity.times(Renewal::Restart, hour(now));
            let order = [Some(validity.replaced.max(hour(now))), times.restart_at, times.renew_at, times.expires_at];
            prop_assert!(order.is_sorted_by(|one, next| one < next), "{order:?}");
        }
    }
}
