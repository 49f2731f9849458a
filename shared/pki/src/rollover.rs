//! When Keyrail's own credentials are replaced.
//!
//! At most two generations exist. Halfway through one's lifetime its successor is created, and is
//! trusted at once. A quarter of a lifetime later the successor comes into use, which leaves a
//! quarter for slow peers to switch.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{CLOCK_SKEW, Error};

/// The times of one generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// When it was created, and first trusted.
    pub born: Timestamp,
    /// When it takes over from its predecessor.
    pub used_from: Timestamp,
    /// When it stops being valid.
    pub expires: Timestamp,
}

/// One set of credentials, with its times.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation<T> {
    /// When it is trusted and used.
    #[serde(flatten)]
    pub window: Window,
    /// The credentials themselves.
    pub material: T,
}

/// Credentials of type `T`, oldest first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generations<T>(Vec<Generation<T>>);

impl<T> Default for Generations<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Generations<T> {
    /// Every generation that peers should accept, oldest first.
    pub fn trusted(&self) -> impl Iterator<Item = &Generation<T>> {
        self.0.iter()
    }

    /// Like [`Self::trusted`], to change them in place.
    pub fn trusted_mut(&mut self) -> impl Iterator<Item = &mut Generation<T>> {
        self.0.iter_mut()
    }

    /// The generation to present at `now`: the newest that has come into use, or else the oldest.
    pub fn in_use(&self, now: Timestamp) -> Option<&Generation<T>> {
        self.0.get(self.position_in_use(now))
    }

    fn position_in_use(&self, now: Timestamp) -> usize {
        self.0
            .iter()
            .rposition(|generation| generation.window.used_from <= now)
            .unwrap_or(0)
    }

    /// If a successor is due, has `mint` make it, and keeps only that and the generation in use.
    pub fn roll<E: From<Error>>(
        &mut self,
        lifetime: Duration,
        now: Timestamp,
        mint: impl FnOnce(&Window) -> Result<T, E>,
    ) -> Result<(), E> {
        let lifetime = SignedDuration::try_from(lifetime).map_err(|_| Error::Validity)?;
        // A creation time in the future means that a clock was wrong. No peer accepts it yet.
        let is_valid = |window: &Window| window.born - CLOCK_SKEW <= now && now < window.expires;
        let is_young = |window: &Window| {
            now.duration_since(window.born)
                < window.expires.duration_since(window.born).min(lifetime) / 2
        };
        if self
            .0
            .last()
            .is_some_and(|newest| is_valid(&newest.window) && is_young(&newest.window))
        {
            return Ok(());
        }
        let in_use = self
            .in_use(now)
            .map(|generation| generation.window)
            .filter(is_valid);
        let notice = in_use.map_or(SignedDuration::ZERO, |old| {
            (old.expires.duration_since(now) / 2).min(lifetime / 4)
        });
        let expires = now.checked_add(lifetime).map_err(|_| Error::Validity)?;
        let window = Window {
            born: now,
            used_from: now + notice,
            expires,
        };
        let material = mint(&window)?;
        self.0
            .retain(|generation| Some(generation.window) == in_use);
        self.0.push(Generation { window, material });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// Rolls at `second`, and gives the births of the generation in use and of those trusted.
    fn roll(generations: &mut Generations<i64>, lifetime: u64, second: i64) -> (i64, Vec<i64>) {
        let now = Timestamp::from_second(second).unwrap();
        generations
            .roll(Duration::from_secs(lifetime), now, |_| {
                Ok::<_, Error>(second)
            })
            .unwrap();
        let in_use = generations.in_use(now).unwrap();
        assert!(in_use.window.born <= now && now < in_use.window.expires);
        (
            in_use.material,
            generations
                .trusted()
                .map(|generation| generation.material)
                .collect(),
        )
    }

    #[test]
    fn a_successor_is_trusted_before_it_is_used() {
        let mut generations = Generations::default();
        for (second, in_use, trusted) in [
            (0, 0, vec![0]),
            (29, 0, vec![0]),
            (30, 0, vec![0, 30]),
            (45, 30, vec![0, 30]),
            (60, 30, vec![30, 60]),
        ] {
            assert_eq!(
                roll(&mut generations, 60, second),
                (in_use, trusted),
                "at {second}"
            );
        }
    }

    #[test]
    fn with_nothing_valid_a_new_generation_is_used_at_once() {
        for second in [1_000_000, -1_000_000] {
            let mut generations = Generations::default();
            roll(&mut generations, 60, 0);
            assert_eq!(roll(&mut generations, 60, second), (second, vec![second]));
        }
    }

    #[test]
    fn a_shorter_lifetime_takes_effect_at_once() {
        let mut generations = Generations::default();
        roll(&mut generations, 1_000_000, 0);
        assert_eq!(roll(&mut generations, 60, 100), (0, vec![0, 100]));
        assert_eq!(roll(&mut generations, 60, 115).0, 100);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2026), failure_persistence: None, ..Default::default() })]

        #[test]
        fn peers_one_step_apart_trust_each_other(lifetime in 40..400_u64, steps in prop::collection::vec(1..10_i64, 200)) {
            let mut generations = Generations::default();
            let (mut second, mut before) = (0, roll(&mut generations, lifetime, 0));
            for step in steps {
                second += step;
                let after = roll(&mut generations, lifetime, second);
                prop_assert!(before.1.contains(&after.0) && after.1.contains(&before.0));
                before = after;
            }
        }
    }
}
