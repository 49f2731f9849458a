use std::{collections::HashMap, num::NonZero, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// A token bucket for each user.
pub struct RateLimit {
    /// The time that one token takes to come back.
    interval: Duration,
    /// The time that an empty bucket takes to fill.
    burst: Duration,
    /// For each user, when its bucket will be full again.
    full_at: Mutex<HashMap<String, Instant>>,
}

impl RateLimit {
    /// One token each `interval`, and up to `burst` of them in one go.
    pub fn new(interval: Duration, burst: u32) -> Self {
        Self {
            interval,
            burst: interval.saturating_mul(burst),
            full_at: Mutex::default(),
        }
    }

    /// `rate` tokens a second, with bursts of four times that.
    pub fn per_second(rate: NonZero<u32>) -> Self {
        Self::new(
            Duration::from_secs(1) / rate.get(),
            rate.get().saturating_mul(4),
        )
    }

    /// The tokens for moving this much data: one for each 32 KiB.
    pub fn tokens_for(bytes: usize) -> u32 {
        (bytes >> 15).try_into().unwrap_or(u32::MAX)
    }

    /// Takes `tokens` if the user has them. A request for more than a bucket holds succeeds when
    /// the bucket is full, and leaves the user in debt.
    pub fn try_take(&self, user: &str, tokens: u32) -> bool {
        self.take_or_say_when(user, tokens).is_ok()
    }

    /// Waits for a token. Waiters are not served in order, so use a [`crate::FairQueue`] where that
    /// matters.
    pub async fn take(&self, user: &str) {
        while let Err(when) = self.take_or_say_when(user, 1) {
            sleep_until(when).await;
        }
    }

    /// Takes `tokens` whether or not the user has them, and waits until the debt is paid. Callers
    /// go on in the order of their calls, and each is woken once.
    pub async fn pace(&self, user: &str, tokens: u32) {
        let now = Instant::now();
        let debt = {
            let mut full_at = self.full_at.lock();
            if full_at.len() == full_at.capacity() {
                full_at.retain(|_, full| *full > now);
            }
            let full = full_at.entry(user.to_owned()).or_insert(now);
            *full = now.max(*full) + self.interval.saturating_mul(tokens);
            *full - now
        };
        if debt > self.burst {
            sleep_until(now + (debt - self.burst)).await;
        }
    }

    fn take_or_say_when(&self, user: &str, tokens: u32) -> Result<(), Instant> {
        let (now, cost) = (Instant::now(), self.interval.saturating_mul(tokens));
        let mut full_at = self.full_at.lock();
        let debt = full_at
            .get(user)
            .map_or(Duration::ZERO, |full| full.duration_since(now));
        let shortfall = debt.saturating_sub(self.burst.saturating_sub(cost));
        if !shortfall.is_zero() {
            return Err(now + shortfall);
        }
        // A full bucket needs no entry. They are dropped only when the map would otherwise
        // grow.
        if full_at.len() == full_at.capacity() && !full_at.contains_key(user) {
            full_at.retain(|_, full| *full > now);
        }
        full_at.insert(user.to_owned(), now + debt + cost);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    fn ten_a_second() -> RateLimit {
        RateLimit::per_second(10.try_into().unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn a_noisy_user_gets_a_burst_and_then_its_rate_and_costs_the_others_nothing() {
        let limit = ten_a_second();
        for (wait, user, admitted) in [
            (0, "noisy", 40),
            (1, "noisy", 10),
            (0, "quiet", 40),
            (59, "noisy", 40),
        ] {
            advance(Duration::from_secs(wait)).await;
            assert_eq!(
                (0..1000).filter(|_| limit.try_take(user, 1)).count(),
                admitted,
                "{user}"
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_paced_user_waits_only_beyond_its_burst() {
        let (limit, start) = (ten_a_second(), Instant::now());
        for (user, tokens, millis) in [("noisy", 40, 0), ("noisy", 5, 500), ("quiet", 40, 500)] {
            limit.pace(user, tokens).await;
            assert_eq!(start.elapsed().as_millis(), millis);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_cost_above_the_burst_is_possible_and_is_paid_off_in_full() {
        let (limit, start) = (ten_a_second(), Instant::now());
        assert!(limit.try_take("large", 100));
        limit.take("large").await;
        assert_eq!(start.elapsed().as_millis(), 6100);
    }
}
