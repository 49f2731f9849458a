//! When a roll's turn has come: its changes have settled, and few enough others are under way.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::{record::Plan, workload::Workload, write::Job};

/// Objects that are applied together then cause one roll.
const QUIET: Duration = Duration::from_secs(3);
/// For values that never settle.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// After the API server has refused the roll.
const REST: Duration = Duration::from_secs(30);

pub struct Pending {
    job: Job,
    since: Instant,
    last_change: Instant,
}

impl Pending {
    pub fn of(
        workload: Arc<Workload>,
        plan: Arc<Plan>,
        before: Option<Self>,
        now: Instant,
    ) -> Self {
        let before = before.filter(|it| it.job.workload.record == workload.record);
        Self {
            since: before.as_ref().map_or(now, |it| it.since),
            last_change: before
                .filter(|it| it.job.plan == plan)
                .map_or(now, |it| it.last_change),
            job: Job { workload, plan },
        }
    }

    pub fn weight(&self) -> usize {
        self.job.plan.weight
    }

    /// Gives its turn to others.
    pub fn step_back(&mut self, now: Instant) {
        (self.since, self.last_change) = (now, now + REST);
    }

    fn is_settled(&self, now: Instant) -> bool {
        let pause = self
            .job
            .workload
            .wishes
            .as_ref()
            .map_or(Duration::ZERO, |it| it.pause);
        now >= (self.last_change + QUIET)
            .min(self.since + LONGEST_WAIT)
            .max(self.since + pause)
    }
}

/// The oldest go first, so one that has been given its turn keeps it until the watch shows its roll.
pub fn due<'a>(
    pending: &[&'a Pending],
    rolling: impl Iterator<Item = &'a Arc<Workload>>,
    at_once: usize,
    now: Instant,
) -> Vec<Job> {
    let (share, mut taken) = (at_once.div_ceil(2), HashMap::<&str, HashSet<&str>>::new());
    for workload in rolling {
        taken
            .entry(workload.namespace())
            .or_default()
            .insert(workload.uid());
    }
    // A tenant can make its own workloads seem to roll.
    let mut total: usize = taken.values().map(|it| it.len().min(share)).sum();
    let mut pending = pending.to_vec();
    pending.sort_by_key(|it| (it.since, it.job.workload.uid()));
    let mut has_turn = |it: &&'a Pending| {
        let (workload, own) = (
            &it.job.workload,
            taken.entry(it.job.workload.namespace()).or_default(),
        );
        if it.job.plan.changes.is_empty() {
            return true;
        }
        // One that is under way may get the value that mends it.
        it.is_settled(now)
            && (own.contains(workload.uid()) || workload.is_manual || {
                let has_room = total < at_once && own.len() < share;
                total += usize::from(has_room);
                has_room && own.insert(workload.uid())
            })
    };
    pending
        .into_iter()
        .filter(&mut has_turn)
        .map(|it| it.job.clone())
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::rolls::{record::Record, workload::KINDS};

    /// `name` begins with its namespace's one letter.
    fn workload(name: &str, pause: &str) -> Arc<Workload> {
        let annotations = json!({"reloader.stakater.com/auto": "true", "deployment.reloader.stakater.com/pause-period": pause});
        let metadata =
            json!({"namespace": name[..1], "name": name, "uid": name, "annotations": annotations});
        let object =
            json!({"metadata": metadata, "spec": {"template": {"spec": {"containers": []}}}});
        Arc::new(Workload::read(&KINDS[0], serde_json::from_value(object).unwrap()).unwrap())
    }

    fn plan(change: &str) -> Arc<Plan> {
        Arc::new(Plan {
            record: Record::default(),
            changes: vec![change.to_owned()],
            unless_newer_than: None,
            weight: 0,
        })
    }

    #[test]
    fn only_so_many_roll_at_once_and_no_namespace_takes_all() {
        let start = Instant::now();
        let pending = ["a1", "a2", "a3", "b1", "c1", "d1"]
            .map(|it| Pending::of(workload(it, ""), plan(""), None, start));
        for (rolling, wanted) in [
            (&[][..], "a1 a2 b1 c1"),
            (&["a3", "e1"], "a1 a3 b1"),
            (&["e1", "e2", "e3", "e4", "e5"], "a1 a2"),
            (&["e1", "e2", "f1", "d1"], "d1"),
        ] {
            let rolling = Vec::from_iter(rolling.iter().map(|it| workload(it, "")));
            let jobs = due(&pending.each_ref(), rolling.iter(), 4, start + QUIET);
            assert_eq!(
                Vec::from_iter(jobs.iter().map(|it| it.workload.name())).join(" "),
                wanted
            );
        }
    }

    #[test]
    fn a_roll_that_is_refused_keeps_no_other_waiting() {
        let start = Instant::now();
        let mut pending =
            ["a1", "a2"].map(|it| Pending::of(workload(it, ""), plan(""), None, start));
        pending[0].step_back(start + QUIET);
        for time in [QUIET, LONGEST_WAIT * 9] {
            let jobs = due(&pending.each_ref(), [].iter(), 1, start + time);
            assert_eq!(
                Vec::from_iter(jobs.iter().map(|it| it.workload.name())),
                ["a2"]
            );
        }
    }

    #[test]
    fn a_roll_waits_for_quiet_or_for_its_pause_but_not_for_ever() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        for (pause, changes_until, wanted) in
            [("", 0, 3), ("", 2, 5), ("", 999, 60), ("2m", 0, 120)]
        {
            let mut pending = None;
            let settled = (0..).find(|time| {
                let (plan, now) = (
                    plan(&changes_until.min(*time).to_string()),
                    start + second * *time,
                );
                let next = Pending::of(workload("a1", pause), plan, pending.take(), now);
                pending.insert(next).is_settled(now)
            });
            assert_eq!(settled, Some(wanted));
        }
    }
}
