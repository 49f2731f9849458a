//! When a node checks its volumes: all in one round, and at another time than other nodes.
//!
//! Checks that come together cost the issuers and NATS far less than the same checks one by one,
//! and share one TokenReview.

use std::{collections::HashMap, time::Duration};

use keyrail_messages::classes::{ClassChanged, SpreadChange};
use keyrail_volume::ObjectName;
use tokio::{
    sync::broadcast::{self, error::RecvError},
    time::{Instant, sleep_until},
};

/// The rounds of one node.
pub struct Rounds {
    every: Duration,
    first: Instant,
    /// `None` stands for changes that were missed.
    due: broadcast::Sender<Option<ClassChanged>>,
}

/// A subscription from [`Rounds::changes`].
pub struct DueChanges(broadcast::Receiver<Option<ClassChanged>>);

impl Rounds {
    /// `chance`, from 0 to 1, places the first round within `every` from now.
    pub fn new(every: Duration, chance: f64) -> Self {
        Self {
            every,
            first: Instant::now() + every.mul_f64(chance),
            due: broadcast::Sender::new(64),
        }
    }

    /// The time until the next round, which is never more than the interval.
    pub fn until_next(&self) -> Duration {
        let now = Instant::now();
        match now.checked_duration_since(self.first) {
            None => self.first - now,
            Some(since) => {
                let into_interval = since.as_nanos() % self.every.as_nanos().max(1);
                self.every - Duration::from_nanos_u128(into_interval)
            }
        }
    }

    /// Subscribes to the changes whose turn has come on this node. None arrive unless
    /// [`Self::follow`] runs.
    pub fn changes(&self) -> DueChanges {
        DueChanges(self.due.subscribe())
    }

    /// Passes each of `changes` on when it is this node's turn.
    pub async fn follow(&self, mut changes: broadcast::Receiver<SpreadChange>) {
        // Every issuer announces a change, and one round of checks covers them all.
        let mut waiting = HashMap::<ObjectName, (Instant, ClassChanged)>::new();
        loop {
            let now = Instant::now();
            for (_, (_, change)) in waiting.extract_if(|_, (turn, _)| *turn <= now) {
                let _ = self.due.send(Some(change));
            }
            let next = waiting.values().map(|(turn, _)| *turn).min();
            let heard = tokio::select! {
                heard = changes.recv() => heard,
                () = sleep_until(next.unwrap_or(now)), if next.is_some() => continue,
            };
            match heard {
                Ok(SpreadChange {
                    change,
                    spread_millis,
                }) if change.namespace.is_none() => {
                    let turn =
                        Instant::now() + self.delay(Duration::from_millis(spread_millis.into()));
                    let (earliest, _) = waiting
                        .entry(change.class.clone())
                        .or_insert((turn, change));
                    *earliest = turn.min(*earliest);
                }
                Ok(SpreadChange { change, .. }) => drop(self.due.send(Some(change))),
                Err(RecvError::Lagged(_)) => drop(self.due.send(None)),
                Err(RecvError::Closed) => return,
            }
        }
    }

    /// Nodes go in the order of their next rounds. So a round never finds a change early, which
    /// would add to the issuers' load while it is highest.
    fn delay(&self, spread: Duration) -> Duration {
        let place = self.until_next().as_secs_f64() / self.every.as_secs_f64().max(f64::EPSILON);
        spread.min(self.every).mul_f64(place)
    }
}

impl DueChanges {
    /// Waits for a change in what `class` gives to `namespace`. With no class, any will do. Also
    /// returns if changes were missed.
    pub async fn of(&mut self, class: Option<&ObjectName>, namespace: &ObjectName) {
        while let Ok(Some(change)) = self.0.recv().await {
            if class.is_none_or(|class| *class == change.class)
                && change.namespace.is_none_or(|it| it == *namespace)
            {
                break;
            }
        }
        // The check that follows covers those that are queued.
        self.0 = self.0.resubscribe();
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{advance, timeout};

    use super::*;

    const EVERY: Duration = Duration::from_secs(300);

    fn name(text: &str) -> ObjectName {
        text.parse().unwrap()
    }

    fn change(class: &str, namespace: Option<&str>, seconds: u32) -> SpreadChange {
        SpreadChange {
            change: ClassChanged {
                class: name(class),
                namespace: namespace.map(name),
            },
            spread_millis: seconds * 1000,
        }
    }

    /// The seconds after which a volume of class `tls` in namespace `shop` is checked, on a node
    /// whose next round is in 150 s.
    async fn checks_after(announced: Vec<SpreadChange>) -> Vec<u64> {
        let (rounds, issuer, start) = (
            Rounds::new(EVERY, 0.5),
            broadcast::Sender::new(8),
            Instant::now(),
        );
        let (following, mut changes) = (rounds.follow(issuer.subscribe()), rounds.changes());
        announced.into_iter().for_each(|it| drop(issuer.send(it)));
        let mut checks = Vec::new();
        let checking = async {
            loop {
                changes.of(Some(&name("tls")), &name("shop")).await;
                checks.push(start.elapsed().as_secs());
            }
        };
        let _ = timeout(EVERY * 2, async { tokio::join!(following, checking) }).await;
        checks
    }

    #[tokio::test(start_paused = true)]
    async fn rounds_keep_their_times_whenever_a_volume_asks() {
        let rounds = Rounds::new(EVERY, 0.1);
        for (wait, until_next) in [(0, 30), (29, 1), (1, 300), (100, 200), (3000, 200)] {
            advance(Duration::from_secs(wait)).await;
            assert_eq!(
                rounds.until_next().as_secs(),
                until_next,
                "after {wait} s more"
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_change_is_checked_once_and_in_the_nodes_turn() {
        let everywhere = |spread| change("tls", None, spread);
        for (announced, expected) in [
            (vec![everywhere(0)], &[0][..]),
            (vec![everywhere(200)], &[100]),
            (vec![everywhere(200); 2], &[100]),
            (vec![everywhere(200), everywhere(20)], &[10]),
            (vec![everywhere(9000)], &[150]),
            (
                vec![everywhere(200), change("tls", Some("shop"), 0)],
                &[0, 100],
            ),
            (
                vec![change("tls", Some("bank"), 0), change("other", None, 0)],
                &[],
            ),
            // More than the channel holds.
            (vec![change("other", None, 0); 9], &[0]),
        ] {
            assert_eq!(
                checks_after(announced.clone()).await,
                expected,
                "{announced:?}"
            );
        }
    }
}
