//! Keeps a wrong admin key from being tried until the account is locked.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

const FIRST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(30 * 60);

/// By a digest of the key and its principal, so that a corrected Secret is tried at once.
pub static REJECTIONS: Rejections = Rejections(Mutex::new(BTreeMap::new()));

pub struct Rejections(Mutex<BTreeMap<u64, Rejection>>);

struct Rejection {
    said: String,
    until: Instant,
    pause: Duration,
}

impl Rejections {
    /// What the KDC said, while this login is not to be tried.
    pub fn standing(&self, login: u64, now: Instant) -> Option<String> {
        self.0
            .lock()
            .get(&login)
            .filter(|it| now < it.until)
            .map(|it| it.said.clone())
    }

    /// Only a wrong key counts towards a lockout. A KDC that is down does not.
    pub fn note(&self, login: u64, said: &str, now: Instant) {
        if !["Preauthentication failed", "Password incorrect"]
            .iter()
            .any(|words| said.contains(words))
            || self.standing(login, now).is_some()
        {
            return;
        }
        let mut rejections = self.0.lock();
        rejections.retain(|_, it| now < it.until + LONGEST_PAUSE);
        let pause = rejections
            .get(&login)
            .map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(last.pause * 2));
        rejections.insert(
            login,
            Rejection {
                said: said.to_owned(),
                until: now + pause,
                pause,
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
        rejections.note(1, "kinit: Preauthentication failed", now);
        rejections.note(2, "kinit: Cannot contact any KDC", now);
        assert_eq!(
            [1, 2].map(|login| rejections.standing(login, now).is_some()),
            [true, false]
        );
        rejections.note(1, "kinit: Preauthentication failed", now + FIRST_PAUSE);
        assert_eq!(
            [2, 3].map(|pauses| rejections.standing(1, now + FIRST_PAUSE * pauses).is_some()),
            [true, false]
        );
    }
}
