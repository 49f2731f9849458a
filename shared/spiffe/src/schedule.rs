//! Which JWT key signs, which are published, and when a successor is due.
//!
//! A valid token can always be verified from a recent key set, because of two rules:
//!
//! - A successor is published for half a key's lifetime before it signs.
//! - A key stays published until its last token has expired.
//!
//! A key has no end until it has a successor, so a late rotation never stops the signing.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Time enough for verifiers to fetch a key that was asked for out of turn.
const NOTICE_ON_DEMAND: Duration = Duration::from_secs(3600);
const LONGEST_MARGIN: Duration = Duration::from_secs(60);

/// The settings of a class that time its JWT keys.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    /// How long each key signs.
    pub key_lifetime: Duration,
    /// How long each token lasts.
    pub token_lifetime: Duration,
}

/// The times of one key. Keys are kept in the order in which they were made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Turn {
    /// When it starts to sign.
    pub signs_from: Timestamp,
    /// When it leaves the key set. No token of its own lasts longer.
    pub retires: Option<Timestamp>,
}

/// A request to replace all keys.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// How soon they must be gone.
    pub within: Option<Duration>,
}

/// What is to be stored.
#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    /// For each key that there is, its times, or `None` if it is to be removed.
    pub kept: Vec<Option<Turn>>,
    /// The times of a key that is to be made.
    pub successor: Option<Turn>,
}

impl Turn {
    /// Whether the key is in the key set.
    pub fn is_published(&self, now: Timestamp) -> bool {
        self.retires.is_none_or(|time| now < time)
    }
}

/// The position of the key that signs. For a clock that is behind every turn, it is the first.
pub fn signer(turns: &[Turn], now: Timestamp) -> Option<usize> {
    let has_begun = |turn: &Turn| turn.is_published(now) && turn.signs_from <= now;
    let first = || turns.iter().position(|turn| turn.is_published(now));
    turns.iter().rposition(has_begun).or_else(first)
}

impl Plan {
    /// Whether it leaves `turns` as they are.
    pub fn changes_nothing(&self, turns: &[Turn]) -> bool {
        self.successor.is_none() && self.kept.iter().flatten().eq(turns)
    }
}

impl Schedule {
    /// What is to become of the keys with these `turns`.
    pub fn plan(&self, turns: &[Turn], demand: Option<Demand>, now: Timestamp) -> Plan {
        let if_published = |turn: &Turn| turn.is_published(now).then_some(*turn);
        let mut kept: Vec<_> = turns.iter().map(if_published).collect();
        let starting = |signs_from| {
            Some(Turn {
                signs_from,
                retires: None,
            })
        };
        let Some(signer) = signer(turns, now) else {
            return Plan {
                kept,
                successor: starting(now),
            };
        };
        let half = self.key_lifetime / 2;
        let is_due = match turns.get(signer + 1) {
            // The class's key lifetime has been shortened since.
            Some(successor) => successor.signs_from > now + half + self.margin(),
            None => turns[signer].signs_from + half <= now,
        };
        if !is_due && demand.is_none() {
            return Plan {
                kept,
                successor: None,
            };
        }

        // A successor that has not signed yet can just go.
        kept[signer + 1..].fill(None);
        let asked = demand.and_then(|it| now.checked_add(it.within?).ok());
        // An earlier demand still holds.
        let deadline = asked.into_iter().chain(turns[signer].retires).min();
        let notice = demand.map_or(half, |_| half.min(NOTICE_ON_DEMAND));
        let halfway = deadline.map(|time| now + time.duration_since(now) / 2);
        let signs_from = earlier(now + notice, halfway);
        let retires = earlier(signs_from + self.token_lifetime + self.margin(), deadline);
        for turn in kept.iter_mut().flatten() {
            turn.retires = Some(earlier(retires, turn.retires));
        }
        Plan {
            kept,
            successor: starting(signs_from),
        }
    }

    /// The times at which the plan, the signer or the key set can change by time alone.
    pub fn milestones(&self, turns: &[Turn]) -> Vec<Timestamp> {
        let of_turn = |turn: &Turn| {
            let successor_is_due = turn.signs_from.checked_add(self.key_lifetime / 2).ok();
            [Some(turn.signs_from), successor_is_due, turn.retires]
        };
        turns.iter().flat_map(of_turn).flatten().collect()
    }

    /// Allows for issuers whose clocks differ.
    fn margin(&self) -> Duration {
        (self.key_lifetime / 8).min(LONGEST_MARGIN)
    }
}

fn earlier(time: Timestamp, limit: Option<Timestamp>) -> Timestamp {
    limit.map_or(time, |limit| limit.min(time))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    const SCHEDULE: Schedule = Schedule {
        key_lifetime: Duration::from_secs(80),
        token_lifetime: Duration::from_secs(20),
    };

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn turns(seconds: &[(i64, Option<i64>)]) -> Vec<Turn> {
        let turn = |(from, until): &(i64, Option<i64>)| Turn {
            signs_from: at(*from),
            retires: until.map(at),
        };
        seconds.iter().map(turn).collect()
    }

    fn apply(plan: Plan) -> Vec<Turn> {
        plan.kept
            .into_iter()
            .flatten()
            .chain(plan.successor)
            .collect()
    }

    #[test]
    fn a_successor_comes_halfway_or_on_demand() {
        let demand = |within: Option<u64>| {
            Some(Demand {
                within: within.map(Duration::from_secs),
            })
        };
        let (one, two) = (&[(0, None)][..], &[(0, Some(110)), (80, None)][..]);
        let far = &[(0, Some(9030)), (9000, None)][..];
        for (before, demand, now, after) in [
            (&[][..], None, 0, one),
            (one, None, 39, one),
            (one, None, 40, two),
            (two, None, 109, two),
            (two, None, 110, &[(80, None)]),
            // After a long outage, the successor is still published first.
            (one, None, 1000, &[(0, Some(1070)), (1040, None)]),
            (far, None, 40, two),
            (one, demand(None), 10, &[(0, Some(80)), (50, None)]),
            (one, demand(Some(20)), 10, &[(0, Some(30)), (20, None)]),
            (
                one,
                demand(Some(u64::MAX)),
                10,
                &[(0, Some(80)), (50, None)],
            ),
            (two, demand(Some(10)), 50, &[(0, Some(60)), (55, None)]),
            (
                two,
                demand(Some(10)),
                90,
                &[(0, Some(100)), (80, Some(100)), (95, None)],
            ),
            (two, demand(None), 50, two),
        ] {
            let plan = SCHEDULE.plan(&turns(before), demand, at(now));
            assert_eq!(apply(plan), turns(after), "{before:?} at {now}, {demand:?}");
        }
    }

    #[test]
    fn a_clock_that_is_behind_still_finds_a_signer() {
        let turns = turns(&[(10, Some(110)), (80, None)]);
        let signers = [0, 79, 80].map(|now| signer(&turns, at(now)));
        assert_eq!(signers, [Some(0), Some(0), Some(1)]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_key_is_published_before_it_signs_and_outlasts_its_tokens(gaps in vec(1..150_i64, 1..40)) {
            let (mut now, mut turns) = (0, turns(&[(0, None)]));
            for gap in gaps {
                now += gap;
                let signing = turns[signer(&turns, at(now)).unwrap()];
                prop_assert!(signing.is_published(at(now) + SCHEDULE.token_lifetime));
                let plan = SCHEDULE.plan(&turns, None, at(now));
                prop_assert!(plan.successor.is_none_or(|it| it.signs_from == at(now + 40)));
                turns = apply(plan);
                prop_assert!(turns.len() <= 3);
                prop_assert!(SCHEDULE.plan(&turns, None, at(now)).changes_nothing(&turns));
            }
        }
    }
}
