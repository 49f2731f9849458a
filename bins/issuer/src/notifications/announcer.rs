//! Sends one notification, with the time over which the nodes are to spread their checks.

use std::time::Duration;

use keyrail_bus::Bus;
use keyrail_messages::classes::{ClassChanged, SpreadChange};
use keyrail_volume::ObjectName;

use crate::{context::Context, front::NameFacts};

/// The spread for each Pod, and its limit for each node. At this pace, renewals delay no new mount.
const FOR_A_POD: Duration = Duration::from_millis(20);
const FOR_A_NODE: Duration = Duration::from_millis(250);
/// With the work itself, a change is everywhere within five minutes.
const LONGEST_SPREAD: Duration = Duration::from_secs(240);

pub struct Announcer<'a> {
    pub context: &'a Context,
    pub name_facts: &'a NameFacts,
    pub bus: &'a Bus,
}

impl Announcer<'_> {
    pub async fn send(&self, change: ClassChanged) {
        let spread = match change.namespace {
            Some(_) => Duration::ZERO,
            None => self.spread_for(&change.class),
        };
        let spread_millis = spread.as_millis().try_into().unwrap_or(u32::MAX);
        self.bus
            .report(&SpreadChange {
                change,
                spread_millis,
            })
            .await;
    }

    fn spread_for(&self, class: &ObjectName) -> Duration {
        let Context { pods, classes, .. } = self.context;
        let slack = || classes.get(class).ok()?.ca()?.slack();
        spread(
            pods.count_users(class),
            self.name_facts.node_count(),
            slack(),
        )
    }
}

/// A tenant chooses the number of Pods, so that can only shorten what the nodes allow. It is `None`
/// while they are not listed.
fn spread(pods: Option<usize>, nodes: usize, slack: Option<Duration>) -> Duration {
    let times =
        |each: Duration, count: usize| each.saturating_mul(count.try_into().unwrap_or(u32::MAX));
    let limits = [
        pods.map(|pods| times(FOR_A_POD, pods)),
        Some(times(FOR_A_NODE, nodes)),
        slack,
    ];
    limits
        .into_iter()
        .flatten()
        .fold(LONGEST_SPREAD, Duration::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_pods_on_many_nodes_spread_a_change_and_only_as_a_rotation_allows() {
        for (pods, nodes, slack, millis) in [
            (Some(0), 1000, None, 0),
            (Some(5), 1000, None, 100),
            (Some(50_000), 2, None, 500),
            (Some(3000), 100, None, 25_000),
            (None, 100, None, 25_000),
            (Some(150_000), 5000, None, 240_000),
            (Some(150_000), 5000, Some(30), 30_000),
        ] {
            let spread = spread(pods, nodes, slack.map(Duration::from_secs));
            assert_eq!(spread.as_millis(), millis, "{pods:?} Pods on {nodes} nodes");
        }
    }
}
