//! The next state of a CA Secret that has to do with Vault. It does no I/O.
//!
//! Every move is a rotation on demand: the successor is trusted at once, signs when all earlier
//! certificates have expired, and the others retire when their last ones have.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_issuance::rotation::{CaWindow, ForcedTimes, Replacement, RotationPolicy};
use keyrail_pki::Certificate;

use crate::{
    backend::auto_tls::{
        RotationRequest,
        ca_secret::{Cas, Ledger},
        vault::{Intermediate, Observed, roots::Root},
    },
    controllers::ca::is_dead,
};

/// What is to sign in the end.
pub enum Target {
    Secret,
    Root(Observed),
    /// A Vault that does not sign for us at the moment. No move begins.
    Unknown,
}

pub struct Plan {
    pub roots: Vec<Root>,
    pub ledger: Ledger,
    /// The times of a CA that is to be generated.
    pub new_ca: Option<ForcedTimes>,
    /// The fingerprints of the CAs that leave the Secret.
    pub dropped: Vec<String>,
}

pub struct Planner<'a> {
    pub cas: &'a Cas,
    pub policy: &'a RotationPolicy,
    pub is_generated: bool,
    /// A class, and its request that has not been acted on.
    pub rotation: Option<(&'a str, &'a RotationRequest)>,
    pub longest_in_use: &'a dyn Fn() -> Duration,
    pub now: Timestamp,
}

impl Planner<'_> {
    /// `None` if nothing changes. `to_store` gives the intermediate to keep beside a root.
    pub fn plan(
        &self,
        target: Target,
        to_store: impl Fn(&Root) -> Option<Arc<Intermediate>>,
    ) -> Option<Plan> {
        let mut plan = self.without_the_dead();
        match target {
            Target::Secret => self.move_to_secret(&mut plan),
            Target::Root(root) => self.move_to(root, &mut plan),
            Target::Unknown => {}
        }
        for root in &mut plan.roots {
            root.stored = to_store(root);
        }
        let is_same = plan.ledger == self.cas.ledger
            && plan.new_ca.is_none()
            && plan.dropped.is_empty()
            && plan
                .roots
                .iter()
                .map(contents)
                .eq(self.cas.roots.iter().map(contents));
        (!is_same).then_some(plan)
    }

    fn all(&self) -> impl Iterator<Item = (&Certificate, &CaWindow)> {
        let windows = self.cas.windows.iter().chain(&self.cas.root_windows);
        self.cas.certificates().zip(windows)
    }

    fn trusted(&self) -> Vec<String> {
        let trusted = self
            .all()
            .filter(|(_, it)| self.policy.is_trusted(it, self.now));
        trusted.map(|(ca, _)| ca.fingerprint()).collect()
    }

    /// A supplied CA is its owner's to remove. Its entry in the ledger keeps it retired.
    fn without_the_dead(&self) -> Plan {
        let own = self.cas.can_drop.iter().map(|it| *it && self.is_generated);
        let can_drop = own.chain(self.cas.roots.iter().map(|_| true));
        let (mut dropped, mut kept) = (Vec::new(), Vec::new());
        for ((ca, window), can_drop) in self.all().zip(can_drop) {
            match can_drop && is_dead(window, self.now) {
                true => dropped.push(ca.fingerprint()),
                false => kept.push(ca.fingerprint()),
            }
        }
        let (mut roots, mut ledger) = (self.cas.roots.clone(), self.cas.ledger.clone());
        roots.retain(|root| kept.contains(&root.fingerprint()));
        ledger.cas.retain(|ca, _| kept.contains(ca));
        Plan {
            roots,
            ledger,
            new_ca: None,
            dropped,
        }
    }

    /// When the successor signs, and when the others retire.
    fn times(&self) -> Replacement {
        let within = self.rotation.and_then(|(_, it)| it.within.clone().ok()?);
        self.policy.force((self.longest_in_use)(), within, self.now)
    }

    fn move_to(&self, target: Observed, plan: &mut Plan) {
        let own = target.certificate.fingerprint();
        let mut others = self.trusted();
        others.retain(|ca| *ca != own);
        let is_new = !plan.roots.iter().any(|root| root.fingerprint() == own);
        let stays = |ca: &String| {
            plan.ledger
                .cas
                .get(ca)
                .is_none_or(|it| it.retires.is_none())
        };
        let is_moving =
            !others.is_empty() && (is_new || others.iter().any(stays) || self.rotation.is_some());
        // The others would be gone, and it too.
        let needed_until = if is_moving {
            self.times().retires
        } else {
            self.now
        };
        if target.certificate.not_after() <= needed_until + self.policy.retirement {
            return;
        }

        match plan.roots.iter_mut().find(|root| root.fingerprint() == own) {
            Some(known) => {
                known.source = target;
                if is_moving && self.rotation.is_some() {
                    known.hurried = Some(self.now);
                }
            }
            None => plan.roots.push(Root {
                source: target,
                published: self.now,
                hurried: None,
                stored: None,
            }),
        }
        if let Some(forced) = plan.ledger.cas.get_mut(&own) {
            forced.retires = None;
        }
        if is_moving {
            let times = self.times();
            retire(&mut plan.ledger, others, &times);
            let withdraws = plan.ledger.cas.values().filter_map(|it| it.retires).max();
            let forced = plan.ledger.cas.entry(own).or_default();
            forced.withdraws = withdraws;
            forced.signs_from = match is_new {
                true => Some(times.signs_from),
                false => forced.signs_from.map(|it| it.min(times.signs_from)),
            };
        }
        // With one root and nothing new, a request waits for the next root.
        if let Some((class, rotation)) = self.rotation.filter(|_| is_moving || is_new) {
            plan.ledger
                .requests
                .insert(class.to_owned(), rotation.request.clone());
        }
    }

    fn move_to_secret(&self, plan: &mut Plan) {
        let stays = |ca: &String| {
            plan.ledger
                .cas
                .get(ca)
                .is_none_or(|it| it.retires.is_none())
        };
        let roots: Vec<_> = plan.roots.iter().map(Root::fingerprint).collect();
        if !roots.iter().any(stays) {
            return;
        }
        let (trusted, times) = (self.trusted(), self.times());
        let successor = times.successor();
        let mut has_successor = false;
        for (ca, window) in self.all().take(self.cas.authorities.len()) {
            let (ca, mut window) = (ca.fingerprint(), *window);
            let had_retired = window.forced.retires.take().is_some() && !trusted.contains(&ca);
            if plan.dropped.contains(&ca) || !self.policy.is_trusted(&window, self.now) {
                continue;
            }
            // One that was on its way out is still in every volume.
            let was_leaving = !had_retired && plan.ledger.cas.contains_key(&ca);
            plan.ledger.cas.insert(
                ca,
                if was_leaving {
                    window.forced
                } else {
                    successor
                },
            );
            has_successor = true;
        }
        if !has_successor && self.is_generated {
            plan.new_ca = Some(successor);
        }
        if has_successor || self.is_generated {
            retire(&mut plan.ledger, roots, &times);
        }
    }
}

fn retire(ledger: &mut Ledger, cas: Vec<String>, times: &Replacement) {
    for ca in cas {
        times.retire(ledger.cas.entry(ca).or_default());
    }
}

fn contents(root: &Root) -> impl PartialEq {
    let stored = root.stored.as_ref().map(|it| it.authority.certificate());
    (&root.source, root.hurried, stored)
}

#[cfg(test)]
mod tests;
