//! When a Pod is restarted, if its volume asks for that and its files have changed.

use jiff::{SignedDuration, Timestamp};

/// A store that makes new values for each read would otherwise restart Pods at every refresh.
const SHORTEST_LIFE: SignedDuration = SignedDuration::from_mins(15);

/// `is_settled` says that the provider has returned the same content twice, or that someone asked.
pub fn time(created_at: Timestamp, swapped_at: Timestamp, is_settled: bool) -> Timestamp {
    match is_settled {
        true => swapped_at,
        false => swapped_at.max(
            created_at
                .saturating_add(SHORTEST_LIFE)
                .unwrap_or(swapped_at),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_young_pod_stays_until_the_change_is_known_to_be_real() {
        let at = |second| Timestamp::from_second(second).unwrap();
        for (swapped, is_settled, restart) in
            [(120, true, 120), (120, false, 900), (3600, false, 3600)]
        {
            assert_eq!(time(at(0), at(swapped), is_settled), at(restart));
        }
    }
}
