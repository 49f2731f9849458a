//! Which Pod of a workload goes next, when, and how. These are pure rules.

mod obstacle;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use keyrail_volume::ObjectName;

pub use self::obstacle::Obstacle;
use crate::pods::{Pod, State};

/// What a turn takes beside the Pod's own stop and start.
const SLACK: SignedDuration = SignedDuration::from_secs(5);
/// A Pod that is unready for longer is broken, and not starting.
const LONGEST_START: SignedDuration = SignedDuration::from_mins(10);
const LONGEST_STOP: SignedDuration = SignedDuration::from_hours(1);
/// A Pod that is still there this long after its grace period is stuck, as on a dead node.
const STUCK_AFTER: SignedDuration = SignedDuration::from_mins(1);
/// A successor always gets this long to start beside its predecessor.
const LEAST_SURGE: SignedDuration = SignedDuration::from_secs(30);
/// After a surge that brought no successor.
const SURGE_AGAIN_AFTER: SignedDuration = SignedDuration::from_mins(10);

#[derive(Debug, Default)]
pub struct Workload {
    pub pods: Vec<Arc<Pod>>,
    /// How many ready Pods it should have. Zero if its controller does not say.
    pub replicas: usize,
    /// For how long a Pod must have been ready to count as such.
    pub min_ready: SignedDuration,
    pub strategy: Strategy,
    /// No issuer is ready.
    pub lacks_issuer: bool,
    /// The Pods that would not be put on their nodes again, each with the taint that forbids it.
    pub shut_out: HashMap<ObjectName, String>,
    /// A DaemonSet's Pods on nodes that do not answer.
    pub on_dead_nodes: HashSet<ObjectName>,
    /// A write to one of its Pods has just been refused.
    pub refuses_writes: bool,
}

/// How a workload's controller replaces a Pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Strategy {
    /// Once it has gone.
    #[default]
    Plain,
    /// Once it has gone, and all with lower numbers are ready.
    Ordered,
    /// Its rollouts start the successor first.
    Surge,
    /// The same, but it is in a rollout.
    SurgeLater,
}

#[derive(Debug)]
pub enum Step<'a> {
    Nothing,
    Evict(&'a Pod),
    /// Have its successor started beside it.
    Surge(&'a Pod),
    /// Return it to the ReplicaSet that it was taken from.
    GiveBack(&'a Pod),
    /// This Pod's turn has come, and it must stay.
    Wait(&'a Pod, Obstacle),
}

impl Workload {
    /// `is_candidate` passes over Pods, such as those that a budget has just blocked.
    pub fn next(&self, now: Timestamp, is_candidate: impl Fn(&Pod) -> bool) -> Step<'_> {
        let staying = || {
            self.pods
                .iter()
                .map(|it| &**it)
                .filter(|it| !is_terminating(it))
        };
        if let Some(pod) = staying().find(|it| it.released_from.is_some()) {
            return match is_candidate(pod) {
                true => self.finish_surge(pod, now),
                false => Step::Nothing,
            };
        }
        let timed = staying().filter(|it| is_candidate(it));
        let mut queue = Vec::from_iter(timed.filter_map(|pod| Some((pod.restart_at?, pod))));
        queue.sort_by_key(|(time, pod)| (*time, &pod.id.name));
        // One that would not come back holds up no other.
        let mut held = None;
        queue.retain(|(time, pod)| {
            let obstacle = self.against_return(pod, now);
            let is_free = obstacle.is_none();
            held = held
                .take()
                .or(obstacle.filter(|_| *time <= now).map(|it| (*pod, it)));
            is_free
        });
        // An unready Pod takes nothing from its workload, and the others may be waiting for it.
        let broken = queue
            .iter()
            .find(|(time, pod)| *time <= now && is_unready(pod));
        match broken.or(queue.first().filter(|_| self.is_first_due(&queue, now))) {
            Some((_, pod)) => self.take(pod, now),
            None => held.map_or(Step::Nothing, |(pod, obstacle)| Step::Wait(pod, obstacle)),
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

    /// How long `pod`'s successor may take to count, if it needs twice as long to start.
    fn start(&self, pod: &Pod) -> SignedDuration {
        let start = match pod.state {
            State::Ready { since } => since.duration_since(pod.created_at),
            _ => SignedDuration::ZERO,
        };
        start.clamp(SignedDuration::ZERO, LONGEST_START) * 2 + self.min_ready + SLACK
    }

    /// How long it takes to replace `pod`.
    fn turn(&self, pod: &Pod) -> SignedDuration {
        pod.grace_period.clamp(SignedDuration::ZERO, LONGEST_STOP) + self.start(pod)
    }

    /// Whether a gap in service now is better than what will follow otherwise.
    fn is_last_chance(&self, pod: &Pod, now: Timestamp) -> bool {
        pod.valid_until()
            .is_some_and(|time| time.duration_since(now) <= self.turn(pod))
    }

    fn is_available(&self, pod: &Pod, now: Timestamp) -> bool {
        // Its node's clock may be ahead of ours.
        matches!(pod.state, State::Ready { since } if now.duration_since(since).max(SignedDuration::ZERO) >= self.min_ready)
    }

    fn others<'a>(&'a self, pod: &Pod) -> impl Iterator<Item = &'a Pod> + Clone {
        let all = self.pods.iter().map(|it| &**it);
        all.filter(|it| it.id != pod.id)
    }

    /// Why no successor could start now.
    fn against_start(&self, pod: &Pod, now: Timestamp) -> Option<Obstacle> {
        let holds = pod.holds.as_ref().filter(|_| !has_expired(pod, now))?;
        let of_volume = holds.obstacle.clone().map(Obstacle::NoVolume);
        self.lacks_issuer
            .then_some(Obstacle::NoIssuer)
            .or(of_volume)
    }

    /// Why `pod` would not come back.
    fn against_return(&self, pod: &Pod, now: Timestamp) -> Option<Obstacle> {
        let number = |pod: &Pod| pod.id.name.as_str().rsplit('-').next()?.parse::<u64>().ok();
        let is_in_the_way = |other: &&Pod| {
            let is_down = is_unready(other) || is_stuck(other, now);
            is_down && number(other) < number(pod)
        };
        let lower =
            (self.strategy == Strategy::Ordered).then(|| self.others(pod).find(is_in_the_way));
        let lower = lower
            .flatten()
            .map(|it| Obstacle::Lower(it.id.name.clone()));
        let taint = self
            .shut_out
            .get(&pod.id.name)
            .cloned()
            .map(Obstacle::Taint);
        self.against_start(pod, now).or(taint).or(lower)
    }

    /// The step for a Pod whose turn has come.
    fn take<'a>(&'a self, next: &'a Pod, now: Timestamp) -> Step<'a> {
        if let Some(obstacle) = self.against_loss(next, now) {
            return Step::Wait(next, obstacle);
        }
        let is_last = !is_unready(next) && !self.others(next).any(|it| self.is_available(it, now));
        if !is_last || self.strategy < Strategy::Surge {
            return Step::Evict(next);
        }
        let can_surge = self.strategy == Strategy::Surge && !self.refuses_writes;
        let since_last = next.released_at.map(|time| now.duration_since(time));
        match since_last {
            None if can_surge => Step::Surge(next),
            _ if self.is_last_chance(next, now) => Step::Evict(next),
            _ if !can_surge => Step::Wait(next, Obstacle::NoSurge),
            Some(time) if time >= SURGE_AGAIN_AFTER => Step::Surge(next),
            _ => Step::Wait(next, Obstacle::Successor(next.valid_until())),
        }
    }

    /// Why the workload cannot spare `next`.
    fn against_loss(&self, next: &Pod, now: Timestamp) -> Option<Obstacle> {
        let others = self.others(next);
        if let Some(pod) = others
            .clone()
            .find(|it| is_terminating(it) && !is_stuck(it, now))
        {
            return Some(Obstacle::Terminating(pod.id.name.clone()));
        }
        // A StatefulSet or DaemonSet makes no other in the place of one that is stuck.
        let (has, wants) = (self.size(), self.replicas);
        let stuck = others.clone().filter(|it| is_terminating(it));
        let stuck = Vec::from_iter(stuck.take(wants.saturating_sub(has)));
        if has + stuck.len() < wants {
            return Some(Obstacle::TooFew { has, wants });
        }
        if is_unready(next) {
            return None;
        }
        let (available, unavailable): (Vec<_>, Vec<_>) = others
            .filter(|it| !is_terminating(it))
            .partition(|it| self.is_available(it, now));
        // One dead node must not let a whole workload's certificates expire. Half are left for a
        // quorum, which a DaemonSet's Pods do not form, or in case the template is what is broken.
        let is_on_dead_node = |pod: &&Pod| self.on_dead_nodes.contains(&pod.id.name);
        let has_enough = available.len() * 2 >= has + stuck.len()
            || (next.pinned.is_some() && unavailable.iter().all(is_on_dead_node))
            || (available.is_empty() && self.strategy == Strategy::Surge)
            || has_expired(next, now);
        let can_spare = has_enough && next.restart_at.is_some_and(|time| time <= now);
        let is_given_up = |pod: &Pod| match pod.state {
            State::Unready { since } => can_spare && now.duration_since(since) > LONGEST_START,
            State::Terminating { .. } => has_enough,
            State::Ready { .. } => false,
        };
        let awaited = unavailable
            .into_iter()
            .chain(stuck)
            .find(|it| !is_given_up(it))?;
        Some(match is_terminating(awaited) {
            true => Obstacle::Stuck(awaited.id.name.clone()),
            false => Obstacle::Unready(awaited.id.name.clone()),
        })
    }

    /// The step for a Pod that has been taken from its ReplicaSet.
    fn finish_surge<'a>(&'a self, pod: &'a Pod, now: Timestamp) -> Step<'a> {
        let is_successor = |it: &Pod| it.released_from.is_none() && self.is_available(it, now);
        if self.others(pod).any(is_successor) {
            return Step::Evict(pod);
        }
        let waited = now.duration_since(pod.released_at.unwrap_or_default());
        if self.replicas > 0 && waited < self.start(pod).max(LEAST_SURGE) {
            return Step::Nothing;
        }
        // A ReplicaSet that fails to make a Pod backs off for up to 17 minutes, and a budget lets no
        // Pod go while none has a controller.
        let lacks_successor = self.size() <= self.replicas.max(1);
        if lacks_successor && !self.refuses_writes {
            return Step::GiveBack(pod);
        }
        match self.against_start(pod, now) {
            _ if self.replicas == 0 => Step::Evict(pod),
            Some(obstacle) => Step::Wait(pod, obstacle),
            // The Pod itself may have what its successor lacks, such as a disk.
            None if self.is_last_chance(pod, now) => Step::Evict(pod),
            None => Step::Wait(pod, Obstacle::Successor(pod.valid_until())),
        }
    }

    /// How many of its Pods are not terminating.
    pub fn size(&self) -> usize {
        self.pods.iter().filter(|pod| !is_terminating(pod)).count()
    }
}

/// Its certificate is then no better than none.
fn has_expired(pod: &Pod, now: Timestamp) -> bool {
    pod.valid_until().is_some_and(|time| time <= now)
}

fn is_stuck(pod: &Pod, now: Timestamp) -> bool {
    matches!(pod.state, State::Terminating { deadline } if now.duration_since(deadline) >= STUCK_AFTER)
}

fn is_unready(pod: &Pod) -> bool {
    matches!(pod.state, State::Unready { .. })
}

pub fn is_terminating(pod: &Pod) -> bool {
    matches!(pod.state, State::Terminating { .. })
}
