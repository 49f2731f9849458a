//! For how long the kubelet waits for an answer.

use std::time::Duration;

use tokio::time::Instant;
use tonic::Request;

/// The kubelet's own limit, for a caller that states none.
const LONGEST_CALL: Duration = Duration::from_secs(120);
const TIME_TO_ANSWER: Duration = Duration::from_secs(1);

/// Until when the call may be held. That is before the kubelet gives up, so that its Event has the
/// cause rather than a timeout.
pub fn of<T>(call: &Request<T>) -> Instant {
    let allowed = call
        .metadata()
        .get("grpc-timeout")
        .and_then(|value| parse_timeout(value.to_str().ok()?));
    let allowed = allowed.unwrap_or(LONGEST_CALL).min(LONGEST_CALL);
    Instant::now() + allowed - TIME_TO_ANSWER.min(allowed / 10)
}

/// tonic enforces the `grpc-timeout` header, but does not tell a handler what it was.
fn parse_timeout(header: &str) -> Option<Duration> {
    let (count, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn timeouts_are_read_in_every_unit() {
        for (header, millis) in [
            ("119999m", 119_999),
            ("2M", 120_000),
            ("3S", 3000),
            ("5000u", 5),
            ("1H", 3_600_000),
        ] {
            assert_eq!(parse_timeout(header), Some(Duration::from_millis(millis)));
        }
        assert_eq!(
            ["", "S", "5", "5s", "-1S", "1é"].map(parse_timeout),
            [None; 6]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn only_a_number_and_a_unit_make_a_timeout(header in "[0-9]{0,22}[HMSmunxé]{0,2}") {
            let is_well_formed = header.trim_start_matches(|c: char| c.is_ascii_digit()).len() == 1 && header.len() > 1;
            prop_assert!(parse_timeout(&header).is_none() || is_well_formed);
        }
    }
}
