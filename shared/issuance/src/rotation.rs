//! Which CA signs, which are trusted, and when a successor is due.
//!
//! Any two valid certificates trust each other, because of two rules:
//!
//! - A certificate expires before its CA leaves the trust bundle.
//! - A new CA signs only once every certificate from before its publication has expired.
//!
//! Where there is no time for the second, volumes are told by when they must have the new bundle.

mod history;

use std::{cell::LazyCell, ops::Range, time::Duration};

use jiff::Timestamp;
use keyrail_volume::duration::MINUTE;
use serde::{Deserialize, Serialize};

pub use self::history::{CaHistory, StoredCa};

const SECOND: Duration = Duration::from_secs(1);

/// The settings of a class that time its CAs' rotation.
#[derive(Clone, Copy, Debug)]
pub struct RotationPolicy {
    /// How long a generated CA is valid: the class's `caCertificateLifetime`.
    pub lifetime: Duration,
    /// How long before its expiry a CA leaves the trust bundle.
    pub retirement: Duration,
    /// The class's `maxCertificateLifetime`.
    pub longest_allowed: Duration,
}

/// The times of one CA.
#[derive(Clone, Copy, Debug)]
pub struct CaWindow {
    /// When its certificate becomes valid.
    pub starts: Timestamp,
    /// When it entered the trust bundle. Certificates from before then do not trust it.
    pub published: Timestamp,
    /// When its certificate, or one above it, expires.
    pub expires: Timestamp,
    /// What a rotation on demand has changed.
    pub forced: ForcedTimes,
}

/// The times that a rotation on demand has set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ForcedTimes {
    /// When this CA, the successor, starts to sign.
    pub signs_from: Option<Timestamp>,
    /// When this CA, which is being replaced, leaves the trust bundle.
    pub retires: Option<Timestamp>,
    /// If it is replaced in a hurry: by when the Pods that mounted it must have restarted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarts_by: Option<Timestamp>,
    /// When the CAs that this one replaces leave the bundle. Their own times go with them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub withdraws: Option<Timestamp>,
}

/// The times of one rotation on demand.
#[derive(Clone, Copy, Debug)]
pub struct Replacement {
    /// When the successor starts to sign.
    pub signs_from: Timestamp,
    /// When the other CAs leave the trust bundle.
    pub retires: Timestamp,
    restarts_by: Option<Timestamp>,
}

impl Replacement {
    /// The times of the successor.
    pub fn successor(&self) -> ForcedTimes {
        ForcedTimes {
            signs_from: Some(self.signs_from),
            withdraws: Some(self.retires),
            ..ForcedTimes::default()
        }
    }

    /// Sets the times of a CA that is replaced, unless an earlier rotation has set sooner ones.
    pub fn retire(&self, ca: &mut ForcedTimes) {
        // A rotation that was called off has left no time to retire.
        let earlier = ca.retires.and(ca.restarts_by);
        ca.restarts_by = earlier.into_iter().chain(self.restarts_by).min();
        ca.retires = ca.retires.into_iter().chain([self.retires]).min();
    }
}

/// The CA that is to sign a certificate, as [`RotationPolicy::choose`] picks it.
#[derive(Debug, PartialEq)]
pub struct SignerChoice {
    /// Its index among the CAs that were passed in.
    pub position: usize,
    /// The longest lifetime that the certificate may have.
    pub longest: Duration,
    /// Whether the certificate must be shortened, because the CA retires too soon.
    pub is_cut: bool,
    /// Whether another trusted CA comes after it, in the order of retirement.
    pub has_successor: bool,
}

impl RotationPolicy {
    /// How long a CA is in the trust bundle.
    pub fn active_life(&self) -> Duration {
        self.lifetime.saturating_sub(self.retirement)
    }

    /// The longest lifetime of a certificate: the class's limit, or a quarter of the active life.
    pub fn longest_certificate(&self) -> Duration {
        self.longest_allowed.min(self.active_life() / 4)
    }

    /// Time for a new CA to be made, written and seen by every issuer.
    pub fn margin(&self) -> Duration {
        (self.active_life() / 16).min(MINUTE)
    }

    /// When `ca` leaves the trust bundle, by age or by a rotation on demand.
    pub fn retires(&self, ca: &CaWindow) -> Timestamp {
        let by_age = self.retires_by_age(ca);
        ca.forced
            .retires
            .map_or(by_age, |forced| forced.min(by_age))
    }

    fn retires_by_age(&self, ca: &CaWindow) -> Timestamp {
        ca.expires
            .saturating_sub(self.retirement)
            .unwrap_or(ca.expires)
    }

    fn time_left(&self, ca: &CaWindow, now: Timestamp) -> Duration {
        self.retires(ca)
            .duration_since(now)
            .try_into()
            .unwrap_or_default()
    }

    /// Whether `ca` has yet to retire.
    pub fn is_trusted(&self, ca: &CaWindow, now: Timestamp) -> bool {
        now < self.retires(ca)
    }

    /// Whether to generate a new CA.
    ///
    /// One is due just before the newest CA is halfway through its active life. That leaves a
    /// quarter for the successor to reach every bundle, and a quarter for the old CA's last
    /// certificates.
    pub fn needs_successor(&self, cas: &[CaWindow], now: Timestamp) -> bool {
        cas.iter()
            .all(|ca| self.time_left(ca, now) < self.successor_lead() || now < ca.starts)
    }

    fn successor_lead(&self) -> Duration {
        self.active_life() / 2 + self.margin() * 2
    }

    /// When `ca` may first sign, if no leaf lasts longer than `in_use`.
    pub fn signs_from(
        &self,
        ca: &CaWindow,
        cas: &[CaWindow],
        now: Timestamp,
        in_use: Duration,
    ) -> Timestamp {
        let older = cas.iter().filter(|other| {
            other.published < ca.published && other.starts <= now && self.is_trusted(other, now)
        });
        // A CA that is being replaced too goes with the older ones, so their haste is not its own.
        let retires = |other| match ca.forced.retires {
            Some(_) => self.retires_by_age(other),
            None => self.retires(other),
        };
        let Some(last_chance) = older.map(retires).max() else {
            return ca.starts;
        };
        if let Some(chosen) = ca.forced.signs_from.filter(|chosen| *chosen < last_chance) {
            return chosen;
        }
        // Waiting until the older CAs retire would make all their certificates expire in the same
        // second.
        let halfway = ca.published + last_chance.duration_since(ca.published) / 2;
        ca.published
            .checked_add(in_use + self.margin())
            .map_or(halfway, |waited| waited.min(halfway))
    }

    /// The times at which the trust, the need for a successor, or the signer of the longest
    /// certificates can change by time alone.
    pub fn milestones(&self, cas: &[CaWindow], now: Timestamp) -> Vec<Timestamp> {
        let longest = self.longest_certificate();
        // A CA signs nothing in its last second.
        let before_retiring = [self.successor_lead(), longest, SECOND, Duration::ZERO];
        let of_ca = |ca: &CaWindow| {
            let retires = self.retires(ca);
            let own = [
                ca.starts,
                ca.expires,
                self.signs_from(ca, cas, now, longest),
            ];
            (before_retiring.into_iter())
                .filter_map(move |time| retires.checked_sub(time).ok())
                .chain(own)
                .chain(ca.forced.signs_from)
                .chain(ca.forced.retires)
        };
        cas.iter().flat_map(of_ca).collect()
    }

    /// Picks the CA to sign a certificate that is to last `wanted`. `None` if no CA may sign.
    ///
    /// It is the first to retire among those that may sign and outlast the certificate. Failing
    /// that, the certificate is cut to fit the one that retires last. `longest_in_use` gives the
    /// longest lifetime that Pods use, and is called only if needed.
    pub fn choose(
        &self,
        cas: &[CaWindow],
        wanted: Duration,
        now: Timestamp,
        longest_in_use: impl FnOnce() -> Duration,
    ) -> Option<SignerChoice> {
        let (longest, longest_in_use) = (self.longest_certificate(), LazyCell::new(longest_in_use));
        let mut trusted: Vec<_> = cas
            .iter()
            .enumerate()
            .filter(|(_, it)| it.starts <= now && self.is_trusted(it, now))
            .collect();
        trusted.sort_by_key(|(_, ca)| (self.retires(ca), ca.published));
        let may_sign = |ca| {
            self.signs_from(ca, cas, now, longest) <= now
                || self.signs_from(ca, cas, now, *longest_in_use) <= now
        };
        let mut best = None;
        for (rank, (position, ca)) in trusted.iter().enumerate() {
            let left = self.time_left(ca, now);
            if left.as_secs() > 0 && may_sign(ca) {
                let is_cut = left < wanted.min(longest);
                let longest = if is_cut {
                    Duration::from_secs(left.as_secs())
                } else {
                    longest
                };
                best = Some(SignerChoice {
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

    /// Takes out each CA that is not preferred, as long as one that is can sign.
    pub fn prefer(
        &self,
        cas: &mut [CaWindow],
        is_preferred: impl IntoIterator<Item = bool>,
        now: Timestamp,
    ) {
        let mut left = cas.to_vec();
        for (ca, _) in left.iter_mut().zip(is_preferred).filter(|it| !it.1) {
            ca.forced.retires = Some(Timestamp::MIN);
        }
        if self.choose(&left, SECOND, now, Duration::default).is_some() {
            cas.copy_from_slice(&left);
        }
    }

    /// The times of a rotation on demand that begins now.
    pub fn force(
        &self,
        longest_in_use: Duration,
        within: Option<Duration>,
        now: Timestamp,
    ) -> Replacement {
        let unhurried = longest_in_use + self.margin();
        let step = within.map_or(unhurried, |within| (within / 2).min(unhurried));
        Replacement {
            signs_from: now + step,
            retires: now + step * 2,
            restarts_by: within.map(|_| now + step * 3),
        }
    }

    /// By when programs are to have dropped the CAs that a rotation on demand has withdrawn: one more
    /// of its steps. If a move was called off, the CA that stays has signed for far longer than a step.
    pub fn dropped_by(&self, signs_from: Option<Timestamp>, withdrawn: Timestamp) -> Timestamp {
        let longest = self.longest_certificate() + self.margin();
        let step = signs_from.map(|time| withdrawn.duration_since(time).unsigned_abs());
        let step = step.map_or(longest, |it| it.min(longest));
        withdrawn.checked_add(step).unwrap_or(withdrawn)
    }

    /// When to restart a Pod that mounts now and never rereads its bundle, if that bundle has a CA
    /// that may be stolen: from when the CA is withdrawn, until the Pod must be gone.
    pub fn restart_window(&self, cas: &[CaWindow], now: Timestamp) -> Option<Range<Timestamp>> {
        let trusted = cas.iter().filter(|ca| self.is_trusted(ca, now));
        let windows = trusted.filter_map(|ca| Some(ca.forced.retires?..ca.forced.restarts_by?));
        windows.min_by_key(|window| window.end)
    }
}

#[cfg(test)]
mod tests;
