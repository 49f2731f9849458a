//! The loop that keeps one volume current: at its times, in the node's rounds, and whenever
//! something changes that it is made from. Each volume has a task of its own, so one that fails
//! delays no other.

mod plan;
#[cfg(test)]
mod tests;

use std::{future::pending, time::Duration};

use keyrail_messages::issue::Times;
use keyrail_runtime::clock;
use keyrail_volume::{Notice, ObjectName};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

pub use self::plan::{Step, after_check, is_due};
use crate::{issuer::Patience, rounds::Rounds};

/// A volume is looked at this often, since a repeated mount may have changed it.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// What the loop needs of a volume, whether its content is in files or behind a socket.
pub trait Renewable {
    /// What an attempt works from, such as the volume's record and its Pod.
    type Facts: Sync;

    /// Waits until those are known. `None` once the volume has gone, which ends the loop.
    fn facts(&mut self) -> impl Future<Output = Option<Self::Facts>> + Send;

    /// What the volume has now, which may be newer than `facts`.
    fn held(&self, facts: &Self::Facts) -> Held;

    /// Renews the content if it is due, or if a check finds it stale. An error has the cause if
    /// the Pod's owner may need to hear of it.
    fn attempt(
        &mut self,
        facts: &Self::Facts,
        patience: &mut Patience,
    ) -> impl Future<Output = Result<Attempted, Option<Notice>>> + Send;

    /// Tells of a failure that has lasted long enough to be worth an Event.
    fn report(&self, _: &Self::Facts, _cause: &Notice) {}

    /// Waits until the addresses of the Pod or its listeners differ from those in `facts`.
    fn new_addresses(&mut self, _: &Self::Facts) -> impl Future<Output = ()> + Send {
        pending()
    }
}

/// A volume's content, as far as its schedule depends on it.
pub struct Held {
    /// The class that it came from. With none, a change of any class may concern it.
    pub class: Option<ObjectName>,
    /// When it is due, and when it expires.
    pub times: Times,
    /// False after a write that was cut off.
    pub is_whole: bool,
}

impl Held {
    fn is_due(&self) -> bool {
        is_due(&self.times, self.is_whole, clock::now())
    }
}

/// An attempt that did not fail.
pub enum Attempted {
    /// The content is current.
    Done,
    /// The next attempt is to come within this time.
    Postponed(Duration),
}

/// When a volume's attempts are made.
pub struct Schedule<'a> {
    /// The node's rounds of checks, and its turns after a change of class.
    pub rounds: &'a Rounds,
    /// Changes when the bus has reconnected, and so may have lost notifications.
    pub connections: watch::Receiver<()>,
    /// The namespace of the volume's Pod.
    pub namespace: &'a ObjectName,
    /// The time until the first attempt.
    pub first_check: Duration,
    /// Whether that attempt may be postponed.
    pub patience: Patience,
}

impl Schedule<'_> {
    /// Runs until the volume has gone.
    pub async fn keep_current(mut self, mut volume: impl Renewable) {
        // Subscribed before the first check, so that no change is missed.
        let mut classes = self.rounds.changes();
        let mut next_check = Instant::now() + self.first_check;
        let mut failures = 0_u32;
        while let Some(facts) = volume.facts().await {
            if Instant::now() >= next_check || (failures == 0 && volume.held(&facts).is_due()) {
                // On the heap, so that a volume at rest does not hold the room for it.
                let outcome = Box::pin(volume.attempt(&facts, &mut self.patience)).await;
                let held = volume.held(&facts);
                let mut postponed = None;
                match outcome {
                    Ok(Attempted::Done) => (failures, self.patience) = (0, Patience::default()),
                    Ok(Attempted::Postponed(time)) => postponed = Some(time),
                    Err(cause) => {
                        failures = failures.saturating_add(1);
                        let is_news = |it: &_| plan::is_worth_an_event(it, failures, held.is_due());
                        if let Some(cause) = cause.filter(is_news) {
                            volume.report(&facts, &cause);
                        }
                    }
                }
                let until_round = postponed.unwrap_or_else(|| self.rounds.until_next());
                let (now, chance) = (clock::now(), fastrand::f64());
                let pause = plan::pause(until_round, &held.times, failures, now, chance);
                next_check = Instant::now() + postponed.map_or(pause, |time| time.min(pause));
            }
            let Held { class, times, .. } = volume.held(&facts);
            let due = async {
                match times.renew_at.filter(|_| failures == 0) {
                    Some(time) if time > clock::now() => clock::sleep_until(time).await,
                    // This bounds the renewals of a node whose clock is ahead of the issuer's.
                    Some(_) => sleep(plan::RETRY.first).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                () = sleep_until(next_check.min(Instant::now() + LONGEST_SLEEP)) => continue,
                () = due => continue,
                () = volume.new_addresses(&facts) => self.patience = Patience::none(),
                () = classes.of(class.as_ref(), self.namespace) => {}
                Ok(()) = self.connections.changed() => {}
            }
            next_check = Instant::now();
        }
    }
}
