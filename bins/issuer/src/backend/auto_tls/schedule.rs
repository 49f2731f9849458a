//! Which CA signs, which are trusted, and when a successor is due. These are pure rules.
//!
//! Any two valid leaves trust each other, because a leaf ends before its CA leaves the bundle, and
//! a CA signs only once every leaf from before its publication has ended. Where there is no time for
//! that, volumes are told by when they must have the new bundle.

use std::{cell::LazyCell, time::Duration};

use jiff::Timestamp;
use keyrail_volume::duration::MINUTE;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub lifetime: Duration,
    pub retirement: Duration,
    /// The class's `maxCertificateLifetime`.
    pub longest_allowed: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Term {
    pub starts: Timestamp,
    pub published: Timestamp,
    pub expires: Timestamp,
    pub hastened: Hastened,
}

/// The times that a rotation on demand has set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hastened {
    pub signs_from: Option<Timestamp>,
    pub retires: Option<Timestamp>,
}

#[derive(Debug, PartialEq)]
pub struct Choice {
    pub position: usize,
    pub longest: Duration,
    /// The CA ends sooner than the class would let the certificate.
    pub is_cut: bool,
    pub has_successor: bool,
}

impl Timing {
    /// How long a CA is in the trust bundle.
    pub fn active_life(&self) -> Duration {
        self.lifetime.saturating_sub(self.retirement)
    }

    pub fn longest_certificate(&self) -> Duration {
        self.longest_allowed.min(self.active_life() / 4)
    }

    /// Time for a new CA to be made, written and seen by every issuer.
    pub fn margin(&self) -> Duration {
        (self.active_life() / 16).min(MINUTE)
    }

    pub fn retires(&self, term: &Term) -> Timestamp {
        let by_age = term
            .expires
            .saturating_sub(self.retirement)
            .unwrap_or(term.expires);
        term.hastened
            .retires
            .map_or(by_age, |hastened| hastened.min(by_age))
    }

    fn time_left(&self, term: &Term, now: Timestamp) -> Duration {
        self.retires(term)
            .duration_since(now)
            .try_into()
            .unwrap_or_default()
    }

    pub fn is_trusted(&self, term: &Term, now: Timestamp) -> bool {
        now < self.retires(term)
    }

    /// Halfway through the newest CA's active life, which leaves a quarter to publish the successor
    /// and a quarter for the last leaves.
    pub fn needs_successor(&self, terms: &[Term], now: Timestamp) -> bool {
        let due_at = self.active_life() / 2 + self.margin() * 2;
        terms
            .iter()
            .all(|term| self.time_left(term, now) < due_at || now < term.starts)
    }

    /// When `term` may first sign, if no leaf lasts longer than `in_use`.
    pub fn signs_from(
        &self,
        term: &Term,
        terms: &[Term],
        now: Timestamp,
        in_use: Duration,
    ) -> Timestamp {
        let older = terms.iter().filter(|other| {
            other.published < term.published && other.starts <= now && self.is_trusted(other, now)
        });
        let Some(last_chance) = older.map(|other| self.retires(other)).max() else {
            return term.starts;
        };
        if let Some(chosen) = term
            .hastened
            .signs_from
            .filter(|chosen| *chosen < last_chance)
        {
            return chosen;
        }
        // To wait until the older CAs end would make every leaf end with them, in the same second.
        let halfway = term.published + last_chance.duration_since(term.published) / 2;
        term.published
            .checked_add(in_use + self.margin())
            .map_or(halfway, |waited| waited.min(halfway))
    }

    /// The CA that ends first among those that may sign and outlast the certificate. Failing that, the
    /// certificate is cut to fit the one that ends last.
    pub fn choose(
        &self,
        terms: &[Term],
        wanted: Duration,
        now: Timestamp,
        longest_in_use: impl FnOnce() -> Duration,
    ) -> Option<Choice> {
        let (longest, longest_in_use) = (self.longest_certificate(), LazyCell::new(longest_in_use));
        let mut trusted: Vec<_> = terms
            .iter()
            .enumerate()
            .filter(|(_, it)| it.starts <= now && self.is_trusted(it, now))
            .collect();
        trusted.sort_by_key(|(_, term)| (self.retires(term), term.published));
        let may_sign = |term| {
            self.signs_from(term, terms, now, longest) <= now
                || self.signs_from(term, terms, now, *longest_in_use) <= now
        };
        let mut best = None;
        for (rank, (position, term)) in trusted.iter().enumerate() {
            let left = self.time_left(term, now);
            if left.as_secs() > 0 && may_sign(term) {
                let is_cut = left < wanted.min(longest);
                let longest = if is_cut {
                    Duration::from_secs(left.as_secs())
                } else {
                    longest
                };
                best = Some(Choice {
                    position: *position,
                    longest,
                    is_cut,
                    has_successor: rank + 1 < trusted.len(),
                });
                if !is_cut {
                    break;
                }
            }
        }
        best
    }

    /// The times of a rotation on demand: when the successor signs, and when the others retire.
    pub fn hasten(
        &self,
        longest_in_use: Duration,
        within: Option<Duration>,
        now: Timestamp,
    ) -> (Timestamp, Timestamp) {
        let unhurried = longest_in_use + self.margin();
        let step = within.map_or(unhurried, |within| (within / 2).min(unhurried));
        (now + step, now + step * 2)
    }
}

#[cfg(test)]
mod tests;
