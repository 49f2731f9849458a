//! By when a program must have newer files than it holds, for each cause.

use jiff::{SignedDuration, Timestamp};
use keyrail_messages::follow::{Trust, Withdrawal};

use crate::volumes::{Cause, Older, Part};

/// A changed source has no time of its own.
const SOURCE_WITHIN: SignedDuration = SignedDuration::from_mins(30);

/// A new Pod would do better from `from`, and must have taken over `by`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Need {
    pub cause: Cause,
    pub part: Part,
    pub from: Timestamp,
    pub by: Timestamp,
}

impl Need {
    /// The time after this share of it.
    pub fn after(&self, share: f64) -> Timestamp {
        let length = self.by.duration_since(self.from).max(SignedDuration::ZERO);
        self.from + length.mul_f64(share)
    }
}

/// Of a program that holds `held` of its key.
pub fn of_key(held: &Older, trust: Option<&Trust>) -> impl Iterator<Item = Need> {
    let need = |cause, from, by| Need {
        cause,
        part: Part::Key,
        from,
        by,
    };
    let expiry = held
        .expires_at
        .map(|by| need(Cause::Expiry, held.due_at.min(by), by));
    let signer = trust
        .zip(held.signer.as_deref())
        .and_then(|(trust, signer)| {
            let from = held.since.max(trust.revision.as_of);
            let Some(ca) = trust.ca(signer) else {
                return Some(need(Cause::SignerGoes, from, from + trust.grace));
            };
            let successors = trust.cas.iter().filter(|it| it.retires > ca.retires);
            let from = successors.map(|it| it.signs_from).min()?.max(from);
            (Some(ca.retires) < held.expires_at).then(|| need(Cause::SignerGoes, from, ca.retires))
        });
    [expiry, signer, of_source(held, Part::Key)]
        .into_iter()
        .flatten()
}

/// Of a program that holds `held` of its trust.
pub fn of_trust(held: &Older, trust: Option<&Trust>) -> impl Iterator<Item = Need> {
    let need = |cause, from, by| Need {
        cause,
        part: Part::Trust,
        from,
        by,
    };
    let of_cas = trust.map(|trust| {
        let from = held.since.max(trust.revision.as_of);
        let signs = trust.first_unknown_signer(&held.authorities, from);
        // A CA that retires by its age needs no haste: it is about to expire.
        let withdrawal = trust
            .last_withdrawal()
            .filter(|_| trust.lacks_any_of(&held.authorities));
        let by = |it: Withdrawal| {
            if it.dropped_by > from {
                it.dropped_by
            } else {
                from + trust.grace
            }
        };
        [
            signs.map(|by| need(Cause::NewCa, from, by)),
            withdrawal.map(|it| need(Cause::RootWithdrawn, from, by(it))),
        ]
    });
    let of_cas = of_cas.into_iter().flatten();
    of_cas.chain([of_source(held, Part::Trust)]).flatten()
}

fn of_source(held: &Older, part: Part) -> Option<Need> {
    held.changed_at.map(|from| Need {
        cause: Cause::Source,
        part,
        from,
        by: from + SOURCE_WITHIN,
    })
}
