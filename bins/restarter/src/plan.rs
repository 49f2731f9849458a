//! Which Pod of a workload goes next, and when. These are pure rules.

use std::{fmt, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use keyrail_volume::ObjectName;

use crate::pods::{Pod, State};

/// What a turn takes beside the Pod's own stop and start.
const SLACK: SignedDuration = SignedDuration::from_secs(5);
/// A Pod that is unready for longer is broken, and not starting.
const LONGEST_START: SignedDuration = SignedDuration::from_mins(10);
const LONGEST_STOP: SignedDuration = SignedDuration::from_hours(1);
/// A Pod that is still there this long after its grace period is stuck, as on a dead node.
const STUCK_AFTER: SignedDuration = SignedDuration::from_mins(1);

#[derive(Debug, Default)]
pub struct Workload {
    pub pods: Vec<Arc<Pod>>,
    /// How many ready Pods it should have. Zero if its controller does not say.
    pub replicas: usize,
    /// For how long a Pod must have been ready to count as such.
    pub min_ready: SignedDuration,
}

#[derive(Debug)]
pub enum Step<'a> {
    Nothing,
    Evict(&'a Pod),
    /// This Pod's turn has come, but the workload cannot spare it.
    Wait(&'a Pod, Obstacle),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Obstacle {
    Terminating(ObjectName),
    Unready(ObjectName),
    TooFew { has: usize, wants: usize },
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Terminating(pod) => write!(f, "Pod {pod} of its workload is still terminating"),
            Self::Unready(pod) => {
                write!(f, "Pod {pod} of its workload is not ready: mend that one")
            }
            Self::TooFew { has, wants } => write!(
                f,
                "its workload has {has} of {wants} Pods: see its controller's Events"
            ),
        }
    }
}

impl Workload {
    /// `is_candidate` passes over Pods, such as those that a budget has just blocked.
    pub fn next(&self, now: Timestamp, is_candidate: impl Fn(&Pod) -> bool) -> Step<'_> {
        let waiting = self
            .pods
            .iter()
            .filter(|pod| !is_terminating(pod) && is_candidate(pod) && !is_born_overdue(pod, now));
        let mut queue: Vec<_> = waiting
            .filter_map(|pod| Some((pod.restart_at?, &**pod)))
            .collect();
        queue.sort_by_key(|(time, pod)| (*time, &pod.id.name));
        // An unready Pod takes nothing from its workload, and the others may be waiting for it.
        let broken = queue
            .iter()
            .find(|(time, pod)| *time <= now && is_unready(pod));
        let Some((_, pod)) = broken.or(queue.first().filter(|_| self.is_first_due(&queue, now)))
        else {
            return Step::Nothing;
        };
        match self.obstacle(pod, now) {
            None => Step::Evict(pod),
            Some(obstacle) => Step::Wait(pod, obstacle),
        }
    }

    /// The first must go early enough for each Pod behind it to get its turn in time.
    fn is_first_due(&self, queue: &[(Timestamp, &Pod)], now: Timestamp) -> bool {
        let (mut ahead, mut is_needed) = (SignedDuration::ZERO, false);
        for (time, pod) in queue {
            is_needed |= time.duration_since(now) <= ahead;
            ahead += self.turn(pod);
        }
        // Never in the first half of its life, or a slow workload would do nothing but restart.
        let is_old_enough = |(time, pod): &(Timestamp, &Pod)| {
            *time <= now || time.duration_since(now) <= now.duration_since(pod.created_at)
        };
        is_needed && queue.first().is_some_and(is_old_enough)
    }

    /// How long it takes to replace `pod`, if its successor needs twice as long to start.
    fn turn(&self, pod: &Pod) -> SignedDuration {
        let start = match pod.state {
            State::Ready { since } => since.duration_since(pod.created_at),
            _ => SignedDuration::ZERO,
        };
        let within = |time: SignedDuration, longest| time.clamp(SignedDuration::ZERO, longest);
        within(pod.grace_period, LONGEST_STOP)
            + within(start, LONGEST_START) * 2
            + self.min_ready
            + SLACK
    }

    fn obstacle(&self, next: &Pod, now: Timestamp) -> Option<Obstacle> {
        let is_leaving = |pod: &&Arc<Pod>| matches!(pod.state, State::Terminating { deadline } if now.duration_since(deadline) < STUCK_AFTER);
        if let Some(pod) = self.pods.iter().find(is_leaving) {
            return Some(Obstacle::Terminating(pod.id.name.clone()));
        }
        let (has, wants) = (self.size(), self.replicas);
        if has < wants {
            return Some(Obstacle::TooFew { has, wants });
        }
        if is_unready(next) {
            return None;
        }
        let is_available = |pod: &Pod| {
            // Its node's clock may be ahead of ours.
            matches!(pod.state, State::Ready { since } if now.duration_since(since).max(SignedDuration::ZERO) >= self.min_ready)
        };
        let others = self
            .pods
            .iter()
            .filter(|pod| pod.id != next.id && !is_terminating(pod));
        let (available, unavailable): (Vec<_>, Vec<_>) = others.partition(|pod| is_available(pod));
        // One dead node must not let a whole DaemonSet's certificates expire.
        let can_spare =
            available.len() * 2 >= has && next.restart_at.is_some_and(|time| time <= now);
        let is_given_up = |pod: &Pod| {
            can_spare
                && matches!(pod.state, State::Unready { since } if now.duration_since(since) > LONGEST_START)
        };
        let awaited = unavailable.into_iter().find(|pod| !is_given_up(pod));
        awaited.map(|pod| Obstacle::Unready(pod.id.name.clone()))
    }

    /// How many of its Pods are not terminating.
    pub fn size(&self) -> usize {
        self.pods.iter().filter(|pod| !is_terminating(pod)).count()
    }
}

/// Its time may come from its template. Then its successors would be evicted as fast as they came.
fn is_born_overdue(pod: &Pod, now: Timestamp) -> bool {
    let is_starting = is_unready(pod) && now.duration_since(pod.created_at) < LONGEST_START;
    is_starting && pod.restart_at.is_some_and(|time| time <= pod.created_at)
}

fn is_unready(pod: &Pod) -> bool {
    matches!(pod.state, State::Unready { .. })
}

pub fn is_terminating(pod: &Pod) -> bool {
    matches!(pod.state, State::Terminating { .. })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pods::Controller;

    const READY: State = State::Ready {
        since: Timestamp::constant(5, 0),
    };

    const UNREADY: State = State::Unready {
        since: Timestamp::constant(900, 0),
    };

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// Pods `p0`, `p1`, … made at second 0. A turn of a ready one takes 10 + 2 × 5 + 5 seconds.
    fn workload(replicas: usize, pods: &[(i64, State)]) -> Workload {
        let pod = |(number, (restart, state)): (usize, &(i64, State))| {
            let id = json!({"namespace": "ns", "name": format!("p{number}"), "uid": format!("u{number}")});
            Arc::new(Pod {
                id: serde_json::from_value(id).unwrap(),
                controller: Controller {
                    api_version: String::new(),
                    kind: String::new(),
                    uid: String::new(),
                },
                created_at: at(0),
                restart_at: Some(at(*restart)),
                state: *state,
                grace_period: SignedDuration::from_secs(10),
            })
        };
        Workload {
            pods: pods.iter().enumerate().map(pod).collect(),
            replicas,
            ..Workload::default()
        }
    }

    fn step(workload: &Workload, now: i64) -> String {
        match workload.next(at(now), |_| true) {
            Step::Nothing => "nothing".to_owned(),
            Step::Evict(pod) => format!("evict {}", pod.id.name),
            Step::Wait(pod, obstacle) => format!("{} waits: {obstacle}", pod.id.name),
        }
    }

    #[test]
    fn the_first_pod_goes_early_enough_for_the_last() {
        for (times, start) in [
            (&[1000][..], 1000),
            (&[1000, 2000, 3000], 1000),
            (&[1000, 1000, 1000], 950),
            (&[1000, 1030, 1030], 980),
            // Not before half of its life.
            (&[60, 60, 60], 30),
        ] {
            let pods: Vec<_> = times.iter().map(|time| (*time, READY)).collect();
            let workload = workload(pods.len(), &pods);
            assert_eq!(
                [start - 1, start].map(|now| step(&workload, now)),
                ["nothing", "evict p0"],
                "{times:?}"
            );
        }
    }

    #[test]
    fn a_ready_pod_goes_only_while_all_others_are_ready() {
        let leaving = |deadline| State::Terminating {
            deadline: at(deadline),
        };
        for (replicas, other, expected) in [
            (2, READY, "evict p0"),
            (2, UNREADY, "p0 waits: Pod p1 of its workload is not ready"),
            (
                2,
                leaving(1010),
                "p0 waits: Pod p1 of its workload is still terminating",
            ),
            (3, READY, "p0 waits: its workload has 2 of 3 Pods"),
            (2, leaving(900), "p0 waits: its workload has 1 of 2 Pods"),
            (1, leaving(900), "evict p0"),
        ] {
            let step = step(&workload(replicas, &[(1000, READY), (9000, other)]), 1000);
            assert!(step.starts_with(expected), "{step}");
        }
    }

    #[test]
    fn a_successor_counts_after_its_min_ready_seconds() {
        let mut workload = workload(2, &[(1000, READY), (9000, State::Ready { since: at(990) })]);
        workload.min_ready = SignedDuration::from_secs(20);
        assert!(step(&workload, 1009).starts_with("p0 waits"));
        assert_eq!(step(&workload, 1010), "evict p0");
    }

    #[test]
    fn an_unready_pod_that_is_due_goes_first() {
        let workload = workload(2, &[(900, READY), (1000, UNREADY)]);
        assert!(step(&workload, 999).starts_with("p0 waits"));
        assert_eq!(step(&workload, 1000), "evict p1");
    }

    #[test]
    fn unready_pods_wait_for_successors_too() {
        assert!(step(&workload(3, &[(950, UNREADY), (950, UNREADY)]), 1000).contains("2 of 3"));
        assert_eq!(step(&workload(1, &[(-1, UNREADY)]), 10), "nothing");
    }

    #[test]
    fn a_broken_pod_is_passed_over_in_the_end_if_half_of_the_workload_stays_ready() {
        let pods = [(1000, READY), (9000, UNREADY), (9000, READY), (9000, READY)];
        for (size, now, expected) in [
            (4, 1500, "p0 waits"),
            (4, 1501, "evict p0"),
            (3, 1501, "p0 waits"),
        ] {
            assert!(
                step(&workload(size, &pods[..size]), now).starts_with(expected),
                "{size} {now}"
            );
        }
    }

    #[test]
    fn no_time_that_a_tenant_can_write_overflows() {
        let far = [Timestamp::MIN, Timestamp::MAX].map(Timestamp::as_second);
        let mut workload = workload(
            2,
            &[
                (
                    far[0],
                    State::Ready {
                        since: Timestamp::MAX,
                    },
                ),
                (far[1], READY),
            ],
        );
        Arc::get_mut(&mut workload.pods[0]).unwrap().grace_period = SignedDuration::MAX;
        assert_eq!(step(&workload, 0), "evict p0");
    }
}
