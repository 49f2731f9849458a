//! The one rule for a program that may not hold what its files have. It is pure.
//!
//! Files are swapped first, and then signalled if that was asked for. What has not been read after
//! that ends in a restart, or else in a warning.

use jiff::{SignedDuration, Timestamp};
use keyrail_api::pod::PodFacts;
use keyrail_messages::follow::Trust;
use keyrail_volume::{
    Notice,
    options::{Renewal, RenewalMode},
};

use super::{
    deadline::{self, Need},
    doubt::{self, Doubt},
    words,
};
use crate::volumes::{Cause, Deadline, Holding, Older, Part, Record};

/// The share of a need's time in which the program can still read the files with no word from us.
const PATIENCE: f64 = 0.2;
/// The same, for content that has no deadline.
const PATIENCE_WITHOUT_DEADLINE: SignedDuration = SignedDuration::from_mins(1);

pub struct Case<'a> {
    pub record: &'a Record,
    pub pod: &'a PodFacts,
    /// The class's, if it has a CA and the node has heard of it.
    pub trust: Option<&'a Trust>,
    pub sends_signals: bool,
    /// csi-node has, and so has had no chance to see a read.
    pub has_just_started: bool,
    /// From 0 to 1. It keeps a cluster's Pods from all going together.
    pub chance: f64,
    pub now: Timestamp,
}

/// What the record is to say, and what the Pod's owner is to be told.
#[derive(Debug)]
pub struct Verdict {
    pub holding: Holding,
    /// A restart that no later read calls off.
    pub restart_at: Option<Timestamp>,
    /// The CAs that an adopted truststore, which cannot be read, is taken to have.
    pub authorities: Option<Vec<String>>,
    pub advice: Option<Notice>,
}

/// What becomes of a Pod whose program needs newer files.
#[derive(Clone, Copy, PartialEq)]
enum Remedy {
    /// It is replaced, whatever it reads.
    Restart,
    RestartUnlessRead,
    WarnUnlessRead,
}

impl Verdict {
    pub fn changes(&self, record: &Record) -> bool {
        self.holding != record.holding
            || self.restart_at != record.times.restart_at
            || self.authorities.is_some()
    }

    /// Returns the advice.
    pub fn apply_to(self, record: &mut Record) -> Option<Notice> {
        (record.holding, record.times.restart_at) = (self.holding, self.restart_at);
        record
            .revision
            .authorities
            .extend(self.authorities.into_iter().flatten());
        self.advice
    }
}

impl Case<'_> {
    pub fn verdict(&self) -> Verdict {
        let Self { record, now, .. } = *self;
        let is_swapped = Part::ALL
            .iter()
            .any(|it| record.holding.part(*it).older.is_some());
        let doubt = is_swapped.then(|| self.doubt()).flatten();
        let remedy = self.remedy(doubt);
        let mut holding = record.holding.clone();
        if !matches!(doubt, Some(Doubt::SubPath(_))) {
            holding.key.settle(doubt.is_none());
            holding.trust.settle(doubt.is_none());
        }
        holding.was_ready |=
            holding.key.is_unopened && !holding.trust.is_unopened && self.is_ready();
        holding.deadline = self.deadline(&holding, remedy);
        holding.dropped = self.dropped(&holding).max(holding.dropped);

        // From before the reads, which count for nothing here.
        let firm = (remedy == Remedy::Restart).then(|| self.deadline(&record.holding, remedy));
        let (firm, planned) = (firm.flatten(), record.times.restart_at);
        let is_earlier = |it: &Deadline| planned.is_none_or(|time| it.act_at < time);
        let firm = firm.filter(is_earlier);
        let announced = holding
            .deadline
            .filter(|it| remedy == Remedy::RestartUnlessRead && it.act_at > now);
        let advice = match firm.or(announced) {
            Some(deadline) if firm.is_some() => Some(words::restart_set(&deadline)),
            Some(deadline) => Some(words::restart_planned(&deadline, doubt)),
            None => self
                .is_change_unheeded(&holding, remedy)
                .then(words::files_changed),
        };
        Verdict {
            holding,
            restart_at: firm.map(|it| it.act_at).or(planned),
            authorities: self.assumed_authorities(),
            advice,
        }
    }

    fn is_ready(&self) -> bool {
        self.pod.containers.iter().all(|it| it.is_ready)
    }

    fn remedy(&self, doubt: Option<Doubt<'_>>) -> Remedy {
        match (self.record.renewal, self.record.mode, doubt) {
            (Renewal::Restart, ..) | (_, Some(RenewalMode::Restart), _) => Remedy::Restart,
            // With no mode, nobody knows whether `in-place` was asked for. 0.1.0 restarts these.
            (_, Some(RenewalMode::Auto), _) | (_, None, Some(Doubt::SubPath(_))) => {
                Remedy::RestartUnlessRead
            }
            (_, Some(RenewalMode::InPlace) | None, _) => Remedy::WarnUnlessRead,
        }
    }

    /// Whoever rules out a restart vouches for all that opens the files.
    fn doubt(&self) -> Option<Doubt<'_>> {
        let is_at_stake =
            self.remedy(None) != Remedy::WarnUnlessRead && self.may_restart_for_source();
        let doubt = doubt::of(self.record, self.pod, self.sends_signals);
        doubt.filter(|it| is_at_stake || matches!(it, Doubt::SubPath(_)))
    }

    /// Content that does not expire restarts a Pod only where that was asked for.
    fn may_restart_for_source(&self) -> bool {
        self.record.times.expires_at.is_some() || self.record.mode == Some(RenewalMode::Restart)
    }

    /// A node may lag behind a volume that has just been renewed.
    fn trust(&self) -> Option<&Trust> {
        let own = self.record.revision.signed.as_ref().map(|it| &it.trust);
        self.trust
            .filter(|it| own.is_none_or(|own| !it.revision.would_undo(own)))
    }

    fn needs(&self, holding: &Holding) -> Vec<Need> {
        let (record, trust) = (self.record, self.trust());
        let mut needs = Vec::new();
        if let Some(older) = &holding.key.older {
            // A new Pod would get no later certificate.
            let is_idle = |it: &Need| it.cause == Cause::Expiry && Some(it.by) == record.expiry();
            needs.extend(deadline::of_key(older, trust).filter(|it| !is_idle(it)));
        }
        match (&holding.trust.older, trust) {
            (Some(older), _) => needs.extend(deadline::of_trust(older, trust)),
            // Plain files get no new trust. Their own schedule may end them soon enough.
            (None, Some(trust)) if record.renewal == Renewal::Restart => {
                let files = Older::of(record, trust.revision.as_of);
                let is_sooner = |it: &Need| record.times.renew_at.is_none_or(|time| it.by < time);
                needs.extend(deadline::of_trust(&files, Some(trust)).filter(is_sooner));
            }
            (None, _) => {}
        }
        needs.retain(|it| it.cause != Cause::Source || self.may_restart_for_source());
        needs
    }

    /// Once set, it only moves earlier, until the program has read the part that it is about.
    fn deadline(&self, holding: &Holding, remedy: Remedy) -> Option<Deadline> {
        if self.pod.is_deleting || self.pod.is_finished {
            return None;
        }
        let restarts = remedy != Remedy::WarnUnlessRead;
        let of_need = |need: Need| {
            let is_asked = self.record.mode == Some(RenewalMode::Restart);
            let share = match remedy {
                Remedy::Restart if is_asked && need.cause == Cause::Source => 0.0,
                Remedy::Restart => 0.5 * self.chance,
                _ if self.has_just_started || self.now < need.after(PATIENCE) => return None,
                // The second half is for the workload's other Pods, and for a successor's start.
                _ => 0.3 + 0.2 * self.chance,
            };
            Some(Deadline {
                cause: need.cause,
                part: need.part,
                act_at: need.after(share),
                by: need.by,
                restarts,
            })
        };
        let last = holding
            .deadline
            .filter(|it| holding.part(it.part).older.is_some());
        let last = last.map(|it| Deadline { restarts, ..it });
        let new = self.needs(holding).into_iter().filter_map(of_need);
        last.into_iter().chain(new).min_by_key(|it| it.act_at)
    }

    /// The last withdrawal that the Pod has lived through, if nothing of its CAs is left.
    fn dropped(&self, holding: &Holding) -> Option<Timestamp> {
        let trust = self.trust()?;
        let time = trust.last_withdrawal()?.at;
        let is_gone = |signer: &str| trust.ca(signer).is_none();
        let (files, key) = (&self.record.revision, holding.key.older.as_ref());
        let has_old = files.authorities.is_empty()
            || trust.lacks_any_of(&files.authorities)
            || files.signer().is_some_and(is_gone)
            || holding
                .trust
                .older
                .as_ref()
                .is_some_and(|it| trust.lacks_any_of(&it.authorities))
            || key.is_some_and(|it| it.signer.as_deref().is_none_or(is_gone));
        (self.pod.created_at <= time && !has_old).then_some(time)
    }

    /// Whether content with no deadline has changed, and nothing but a word will follow.
    fn is_change_unheeded(&self, holding: &Holding, remedy: Remedy) -> bool {
        // A claim's program has no reason to look, so its owner hears of it at once.
        let (holding, patience) = match remedy {
            Remedy::Restart => (&self.record.holding, SignedDuration::ZERO),
            _ => (holding, PATIENCE_WITHOUT_DEADLINE),
        };
        let mut changes = Part::ALL
            .iter()
            .filter_map(|it| holding.part(*it).older.as_ref()?.changed_at);
        !self.may_restart_for_source() && changes.any(|it| self.now.duration_since(it) >= patience)
    }

    /// All that is known is that it was written when its Pod was created. From then on, a CA that
    /// is replaced outright is noticed.
    fn assumed_authorities(&self) -> Option<Vec<String>> {
        let trust = self
            .trust
            .filter(|_| self.record.revision.authorities.is_empty())?;
        let is_adopted =
            self.record.revision.digest.is_empty() && self.record.times.renew_at.is_some();
        let has_one = trust.cas.len() == 1;
        let known = trust
            .cas
            .iter()
            .filter(|ca| ca.signs_from <= self.pod.created_at || !(ca.is_forced || has_one));
        let mut names = Vec::from_iter(known.map(|ca| ca.name.clone()));
        names.extend(names.is_empty().then(|| "unknown".to_owned()));
        is_adopted.then_some(names)
    }
}
