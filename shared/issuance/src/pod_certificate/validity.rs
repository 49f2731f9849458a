//! A certificate's times, within what the API server accepts from a signer.

use std::time::Duration;

use jiff::Timestamp;
use keyrail_volume::duration::{HOUR, MINUTE};

/// The API server refuses a certificate that is valid for less.
pub const SHORTEST: Duration = HOUR;
/// The API server wants the start within five minutes of its own clock. This leaves three for ours
/// to be behind.
const BACKDATING: Duration = MINUTE.saturating_mul(2);
/// The API server wants the renewal at least this long after the start.
const EARLIEST_RENEWAL: Duration = MINUTE.saturating_mul(10);
/// The kubelet adds up to five minutes to a renewal's time, and looks once a minute.
pub const KUBELET_DELAY: Duration = MINUTE.saturating_mul(6);

/// The times of one certificate, in whole seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    /// When it becomes valid, which is in the past.
    pub not_before: Timestamp,
    /// When the kubelet is to ask for the next.
    pub begin_refresh_at: Timestamp,
    /// When it expires.
    pub not_after: Timestamp,
}

impl Validity {
    /// As long as both limits allow, or `None` if that is under [`SHORTEST`].
    ///
    /// `requested` is the request's `maxExpirationSeconds`, in which the backdating counts.
    /// `allowed` is the class's limit, which counts from `now`.
    pub fn plan(
        requested: Duration,
        allowed: Duration,
        renew_after: Option<Duration>,
        now: Timestamp,
    ) -> Option<Self> {
        let whole = |time: Duration| Duration::from_secs(time.as_secs());
        let span = whole(requested.min(allowed.saturating_add(BACKDATING)));
        if span < SHORTEST {
            return None;
        }
        let not_before = Timestamp::from_second(now.as_second()).ok()? - BACKDATING;
        let renewal = Self::renewal(span, renew_after);
        Some(Self {
            not_before,
            begin_refresh_at: not_before.checked_add(whole(renewal)).ok()?,
            not_after: not_before.checked_add(span).ok()?,
        })
    }

    /// The shortest certificate, renewed at `turn` or as near to it as the API server allows.
    pub fn until_turn(turn: Timestamp, now: Timestamp) -> Option<Self> {
        let shortest = Self::plan(SHORTEST, SHORTEST, None, now)?;
        let (earliest, latest) = (
            shortest.not_before + EARLIEST_RENEWAL,
            shortest.begin_refresh_at,
        );
        // The second after it, since a renewal that came too early would meet the same CA.
        let turn = Timestamp::from_second(turn.as_second() + 1).ok()?;
        Some(Self {
            begin_refresh_at: turn.clamp(earliest, latest),
            ..shortest
        })
    }

    /// The age at which a certificate is renewed: two thirds of `span`, or `renew_after` if that is
    /// sooner.
    pub fn renewal(span: Duration, renew_after: Option<Duration>) -> Duration {
        (span / 3 * 2)
            .min(renew_after.unwrap_or(Duration::MAX))
            .max(EARLIEST_RENEWAL)
    }
}

#[cfg(test)]
mod tests {
    use keyrail_volume::duration::{Spelled, parse};
    use proptest::{option, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_certificate_lasts_as_long_as_the_request_and_the_class_allow() {
        let now: Timestamp = "2026-01-01T00:00:00.9Z".parse().unwrap();
        for (requested, allowed, renew_after, expected) in [
            ("1h", "15d", "", Some(["40m", "1h"])),
            ("1d", "15d", "", Some(["16h", "1d"])),
            ("91d", "58m", "", Some(["40m", "1h"])),
            ("91d", "57m59s", "", None),
            ("1d", "15d", "1h", Some(["1h", "1d"])),
            ("1d", "15d", "1s", Some(["10m", "1d"])),
            ("1h", "15d", "1d", Some(["40m", "1h"])),
        ] {
            let limits = [requested, allowed].map(|it| parse(it).unwrap());
            let planned = Validity::plan(limits[0], limits[1], parse(renew_after).ok(), now);
            let since_start = planned.map(|it| {
                assert_eq!(it.not_before.to_string(), "2025-12-31T23:58:00Z");
                [it.begin_refresh_at, it.not_after]
                    .map(|time| time.duration_since(it.not_before).unsigned_abs())
                    .map(|time| Spelled(time).to_string())
            });
            assert_eq!(
                since_start,
                expected.map(|it| it.map(str::to_owned)),
                "{requested} {allowed} {renew_after}"
            );
        }
    }

    #[test]
    fn a_certificate_from_a_ca_that_is_leaving_is_renewed_at_its_successors_turn() {
        let at = |time: &str| format!("2026-01-01T{time}Z").parse::<Timestamp>().unwrap();
        for (turn, renewal) in [
            ("12:01:00", "12:08:00"),
            ("12:27:00.5", "12:27:01"),
            ("12:55:00", "12:38:00"),
        ] {
            let planned = Validity::until_turn(at(turn), at("12:00:00")).unwrap();
            assert_eq!(
                (planned.begin_refresh_at, planned.not_after),
                (at(renewal), at("12:58:00"))
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(18), ..ProptestConfig::with_cases(5000) })]

        /// The conditions are the API server's, and one of our own.
        #[test]
        fn the_api_server_accepts_the_times_for_any_request(
            requested in prop_oneof![3600..4000_u64, 3600..=7_862_400_u64],
            allowed in prop_oneof![3_480_000..4_000_000_u64, 3_480_000..u64::MAX],
            renew_after in option::of(0..100_000_000_u64),
            now in 1_700_000_000_000..4_000_000_000_000_i64,
        ) {
            let now = Timestamp::from_millisecond(now).unwrap();
            let (allowed, renew_after) = (Duration::from_millis(allowed), renew_after.map(Duration::from_millis));
            let planned = Validity::plan(Duration::from_secs(requested), allowed, renew_after, now).unwrap();
            let times = [planned.not_before, planned.begin_refresh_at, planned.not_after];
            prop_assert!(times.iter().all(|it| it.subsec_nanosecond() == 0));
            let [start, refresh, end] = times.map(Timestamp::as_second);
            prop_assert!((0..300).contains(&(now.as_second() - start)));
            prop_assert!((3600..=requested).contains(&end.abs_diff(start)));
            prop_assert!((start + 600..=end - 600).contains(&refresh));
            prop_assert!(planned.not_after.duration_since(now).unsigned_abs() <= allowed);
        }
    }
}
