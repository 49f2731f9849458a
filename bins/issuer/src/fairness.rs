//! Allowances, so that one noisy node or namespace cannot take the issuer from the rest.

use std::{collections::HashMap, time::Duration};

use keyrail_volume::ObjectName;
use parking_lot::Mutex;
use tokio::time::Instant;

/// How much of its rate anyone may use in one go.
const BURST: Duration = Duration::from_secs(4);

pub struct Allowance {
    cost: Duration,
    /// For each user, when its past use will have been paid off.
    paid_at: Mutex<HashMap<ObjectName, Instant>>,
}

impl Allowance {
    pub fn per_second(rate: std::num::NonZero<u32>) -> Self {
        Self {
            cost: Duration::from_secs(1) / rate.get(),
            paid_at: Mutex::default(),
        }
    }

    pub fn admits(&self, user: &ObjectName, now: Instant) -> bool {
        let mut paid_at = self.paid_at.lock();
        let owed_until = paid_at.get(user).map_or(now, |paid| now.max(*paid)) + self.cost;
        if owed_until > now + BURST {
            return false;
        }
        if paid_at.len() == paid_at.capacity() {
            paid_at.retain(|_, paid| *paid > now);
        }
        paid_at.insert(user.clone(), owed_until);
        true
    }

    /// Gives back a turn that turned out to cost nothing.
    pub fn refund(&self, user: &ObjectName) {
        if let Some(paid) = self.paid_at.lock().get_mut(user) {
            *paid -= self.cost;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_noisy_user_gets_a_burst_and_then_its_rate_and_costs_the_others_nothing() {
        let (allowance, start) = (
            Allowance::per_second(10.try_into().unwrap()),
            Instant::now(),
        );
        let admitted = |user: &str, second| {
            (0..1000)
                .filter(|_| {
                    allowance.admits(&user.parse().unwrap(), start + Duration::from_secs(second))
                })
                .count()
        };
        assert_eq!(
            [
                admitted("noisy", 0),
                admitted("noisy", 1),
                admitted("quiet", 1),
                admitted("noisy", 60)
            ],
            [40, 10, 40, 40]
        );
    }

    #[test]
    fn turns_that_are_given_back_use_up_nothing() {
        let (allowance, now) = (
            Allowance::per_second(10.try_into().unwrap()),
            Instant::now(),
        );
        let user = "waiting".parse().unwrap();
        for _ in 0..1000 {
            assert!(allowance.admits(&user, now));
            allowance.refund(&user);
        }
        assert_eq!(
            (0..1000).filter(|_| allowance.admits(&user, now)).count(),
            40
        );
    }
}
