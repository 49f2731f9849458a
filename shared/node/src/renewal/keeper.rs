//! One attempt to make a volume current, with as little as will do: nothing, new trust, a check, or
//! a renewal.

use std::net::IpAddr;

use jiff::Timestamp;
use keyrail_runtime::clock;
use tokio::time::Instant;

use super::{
    Failure, Held, Renewable,
    plan::{self, Step, TrustStep},
};
use crate::{
    classes::{ClassState, Sources},
    issuer::Check,
};

/// After this many failures in a row, about four minutes, a check no longer gives way to new
/// mounts. So that is the most that an overload can hide a change.
const MOST_POSTPONEMENTS: u32 = 9;

/// What the loop remembers of one volume.
pub struct Keeper {
    /// As of the last attempt.
    pub class: ClassState,
    /// Newer sources than those of the content's revision, which a check has found it current with.
    checked: Option<String>,
    pub pod_ips: Vec<IpAddr>,
    /// Something has changed that the Pod needs at once, such as its own address.
    pub is_urgent: bool,
    pub failures: u32,
    /// When the content was last renewed, or else when the loop began.
    since: Timestamp,
    /// From 0 to 1. It spreads the renewals of volumes whose signer is going.
    chance: f64,
}

impl Keeper {
    pub fn new() -> Self {
        Self {
            class: ClassState::default(),
            checked: None,
            pod_ips: Vec::new(),
            is_urgent: false,
            failures: 0,
            since: clock::now(),
            chance: fastrand::f64(),
        }
    }

    /// With earlier times, if a rotation needs that.
    pub fn under_trust(&self, mut held: Held) -> Held {
        if let Some(trust) = &self.class.trust {
            held.times = plan::times_under(&held, trust, self.since, self.chance);
        }
        held
    }

    pub async fn attempt<V: Renewable>(
        &mut self,
        volume: &mut V,
        facts: &V::Facts,
    ) -> Result<(), Failure> {
        let (held, trust) = (
            self.under_trust(volume.held(facts)),
            self.class.trust.clone(),
        );
        let trust = trust.as_deref().filter(|it| !plan::is_outdated(it, &held));
        if held.is_due() {
            return self.renew(volume, facts).await;
        }
        let step = trust.map_or(TrustStep::Nothing, |it| plan::on_trust(&held, it));
        let mut unwritten = trust.filter(|_| step == TrustStep::Write);
        // First, because it needs nothing from the issuer, and a check may fail.
        if let Some(trust) = unwritten.take_if(|_| !held.has_password_secret) {
            volume.replace_trust(facts, trust, None).await?;
        }
        let checked = self.checked.as_deref();
        if !self.is_urgent
            && self.failures == 0
            && step != TrustStep::Renew
            && !plan::needs_check(&held, checked, &self.class.sources)
        {
            return Ok(());
        }

        // Also before a renewal that is certain, so that a crowd of those gives way to new mounts.
        let check = Check {
            revision: &held.revision,
            can_wait: !self.is_urgent && self.failures < MOST_POSTPONEMENTS,
            needs_password: unwritten.is_some(),
        };
        let answer = volume.check(facts, check).await;
        match plan::after_check(answer, &held) {
            Step::Retry(cause) => Err(cause),
            Step::Renew => self.renew(volume, facts).await,
            Step::Keep { .. } if step == TrustStep::Renew => self.renew(volume, facts).await,
            Step::Keep { sources, password } => {
                self.checked = sources.or(self.checked.take());
                match unwritten {
                    Some(trust) => volume.replace_trust(facts, trust, password).await,
                    None => Ok(()),
                }
            }
            Step::AwaitRestart => {
                if let Sources::Known(sources) = &self.class.sources {
                    self.checked = Some(sources.clone());
                }
                Ok(())
            }
        }
    }

    async fn renew<V: Renewable>(
        &mut self,
        volume: &mut V,
        facts: &V::Facts,
    ) -> Result<(), Failure> {
        volume.renew(facts).await?;
        (self.checked, self.since) = (None, clock::now());
        Ok(())
    }

    /// Returns when to try again, after a failure.
    pub fn conclude<V: Renewable>(
        &mut self,
        volume: &V,
        facts: &V::Facts,
        outcome: Result<(), Failure>,
    ) -> Option<Instant> {
        let Err(cause) = outcome else {
            (self.failures, self.is_urgent) = (0, false);
            volume.report(facts, Ok(()));
            return None;
        };
        self.failures = self.failures.saturating_add(1);
        let held = self.under_trust(volume.held(facts));
        let is_in_danger = plan::is_in_danger(&held, clock::now());
        let is_news = |it: &_| plan::is_worth_an_event(it, self.failures, is_in_danger);
        if let Some(cause) = cause.filter(is_news) {
            volume.report(facts, Err(&cause));
        }
        let usual = || plan::pause(&held.times, self.failures, clock::now(), fastrand::f64());
        Some(Instant::now() + volume.short_pause().unwrap_or_else(usual))
    }
}
