//! Authenticates the API server, by a random token in the path of each webhook.
//!
//! An API server shows a webhook no credentials unless its own flags are changed, which managed
//! clusters do not allow. No tenant may read webhook configurations, so a token there is as good as
//! a password.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// Precedes the token in a path, so that a token cannot be mistaken for a hook's name.
pub const PREFIX: &str = "/t/";
/// An annotation on each webhook configuration. It lets every replica learn the next token long
/// before it is used.
pub const NEXT_TOKEN: &str = "keyrail.dev/next-token";
/// Tokens rotate because they can leak: when a webhook that fails closed is unreachable, the API
/// server quotes its URL to the user.
const ROTATE_EVERY: Duration = Duration::from_secs(600);
/// Time for every replica to see the next token.
const FIRST_ROTATION_AFTER: Duration = Duration::from_secs(60);
/// How long an old token is still accepted, so that every API server can stop using it.
const GRACE: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
#[error("the system gives no random numbers")]
pub struct NoRandomness;

fn generate() -> Result<String, NoRandomness> {
    let mut bytes = [0; 16];
    aws_lc_rs::rand::fill(&mut bytes)
        .map(|()| hex::encode(bytes))
        .map_err(|_| NoRandomness)
}

pub fn in_path(path: &str) -> Option<String> {
    Some(path.strip_prefix(PREFIX)?.split('/').next()?.to_owned())
}

/// The tokens that the Lease holder writes.
#[derive(Clone)]
pub struct TokenRotation {
    pub current: String,
    pub next: String,
    due: Instant,
}

impl TokenRotation {
    /// Continues from the registered tokens. If no webhook is registered yet, a new token is used
    /// at once.
    pub fn resume(in_use: Option<String>, next: Option<String>) -> Result<Self, NoRandomness> {
        Ok(Self {
            current: in_use.map_or_else(generate, Ok)?,
            next: next.map_or_else(generate, Ok)?,
            due: Instant::now() + FIRST_ROTATION_AFTER,
        })
    }

    pub fn advance(self) -> Result<Self, NoRandomness> {
        if Instant::now() < self.due {
            return Ok(self);
        }
        Ok(Self {
            current: self.next,
            next: generate()?,
            due: Instant::now() + ROTATE_EVERY,
        })
    }
}

/// The tokens that a replica accepts: those that are registered, or were within [`GRACE`].
#[derive(Default)]
pub struct AcceptedTokens(Mutex<HashMap<String, Instant>>);

impl AcceptedTokens {
    pub fn contains(&self, token: &str, registered: impl Iterator<Item = String>) -> bool {
        self.refresh(registered);
        self.0.lock().contains_key(token)
    }

    pub async fn run<T: Iterator<Item = String>>(&self, registered: impl Fn() -> T) {
        loop {
            self.refresh(registered());
            sleep(GRACE / 3).await;
        }
    }

    fn refresh(&self, registered: impl Iterator<Item = String>) {
        let mut seen = self.0.lock();
        seen.extend(registered.map(|token| (token, Instant::now())));
        seen.retain(|_, when| when.elapsed() < GRACE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_token_that_was_announced_is_ever_put_to_use() {
        let in_use = in_path(&format!("{PREFIX}registered/hold"));
        let mut rotation = TokenRotation::resume(in_use, None).unwrap();
        assert_eq!(rotation.current, "registered");
        for pause in [FIRST_ROTATION_AFTER, ROTATE_EVERY] {
            let before = rotation.clone();
            rotation = rotation.advance().unwrap();
            assert_eq!(rotation.current, before.current);
            sleep(pause).await;
            rotation = rotation.advance().unwrap();
            assert_ne!(rotation.next, before.next);
            assert_eq!(rotation.current, before.next);
        }
    }
}
