//! Backs off after the KDC rejects the admin key, so that retries do not lock the account.

use std::{collections::BTreeMap, time::Duration};

use keyrail_runtime::Backoff;
use parking_lot::Mutex;
use tokio::time::Instant;

const BACKOFF: Backoff = Backoff {
    first: Duration::from_secs(60),
    longest: Duration::from_secs(30 * 60),
};

/// Keyed by a hash of the key and its principal, so that a corrected Secret is tried at once.
pub static REJECTIONS: Rejections = Rejections(Mutex::new(BTreeMap::new()));

pub struct Rejections(Mutex<BTreeMap<u64, Rejection>>);

struct Rejection {
    message: String,
    until: Instant,
    count: u32,
}

impl Rejections {
    /// The KDC's error message, if this login is still backing off.
    pub fn active(&self, login: u64, now: Instant) -> Option<String> {
        self.0
            .lock()
            .get(&login)
            .filter(|it| now < it.until)
            .map(|it| it.message.clone())
    }

    /// Records a failed login. Only a wrong key starts a backoff: an unreachable KDC locks no
    /// account.
    pub fn record(&self, login: u64, message: &str, now: Instant) {
        if !["Preauthentication failed", "Password incorrect"]
            .iter()
            .any(|words| message.contains(words))
            || self.active(login, now).is_some()
        {
            return;
        }
        let mut rejections = self.0.lock();
        rejections.retain(|_, it| now < it.until + BACKOFF.longest);
        let count = rejections
            .get(&login)
            .map_or(1, |last| last.count.saturating_add(1));
        rejections.insert(
            login,
            Rejection {
                message: message.to_owned(),
                until: now + BACKOFF.after(count),
                count,
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wrong_key_pauses_and_only_that_key_for_ever_longer() {
        let (rejections, now) = (Rejections(Mutex::default()), Instant::now());
        rejections.record(1, "kinit: Preauthentication failed", now);
        rejections.record(2, "kinit: Cannot contact any KDC", now);
        assert_eq!(
            [1, 2].map(|login| rejections.active(login, now).is_some()),
            [true, false]
        );
        rejections.record(1, "kinit: Preauthentication failed", now + BACKOFF.first);
        assert_eq!(
            [2, 3].map(|backoffs| rejections
                .active(1, now + BACKOFF.first * backoffs)
                .is_some()),
            [true, false]
        );
    }
}
