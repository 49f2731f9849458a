//! Which containers get a volume's signal now. This is a pure rule.
//!
//! A process's masks can prove only that a handler is missing: Go, the JVM and tini catch signals that
//! then end them. So the rule goes by what the kubelet says of the container.

use jiff::{SignedDuration, Timestamp};
use keyrail_api::pod::{Container, PodFacts, Run};
use keyrail_volume::options::Reload;

use crate::volumes::{Record, Swap};

/// How long a program may take to set up its handler, or to shut down.
pub const START_UP: SignedDuration = SignedDuration::from_secs(30);
/// A container without a probe is ready at once, and its program is given this long.
const START_UP_WITHOUT_PROBE: SignedDuration = SignedDuration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Task {
    Send(Run),
    /// It has ended after its last signal.
    NoteDeath,
}

pub fn tasks<'a>(
    record: &'a Record,
    pod: &'a PodFacts,
    reload: &'a Reload,
    now: Timestamp,
) -> impl Iterator<Item = (&'a Container, Task)> {
    let swap = record.swap.as_ref().filter(|_| record.is_whole());
    let meant = pod
        .containers
        .iter()
        .filter(|it| it.is_signalled(&record.volume, reload));
    meant.filter_map(move |it| Some((it, task(swap?, it, pod.is_deleting, now)?)))
}

fn task(swap: &Swap, container: &Container, is_deleting: bool, now: Timestamp) -> Option<Task> {
    let name = &container.name;
    if swap.killed.contains(name) {
        return None;
    }
    // The kubelet's time is rounded down.
    let has_died = swap
        .sent_at
        .get(name)
        .zip(container.last_end)
        .is_some_and(|(sent, end)| {
            end.as_second() >= sent.as_second() && end.duration_since(*sent) <= START_UP
        });
    if has_died && !is_deleting {
        return Some(Task::NoteDeath);
    }
    let run = container.running_since_before(swap.at)?;
    let has_started =
        container.proves_readiness || now.duration_since(run.started_at) > START_UP_WITHOUT_PROBE;
    // A Pod that drains has started, whatever its probe says now.
    let is_ready = (container.is_ready || is_deleting) && has_started;
    (is_ready && !swap.signalled.contains(name)).then(|| Task::Send(run.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_signal_comes_before_a_container_is_ready_or_after_one_has_ended_it() {
        type Change = fn(&mut Container, &mut Swap);
        fn at(second: i64) -> Timestamp {
            Timestamp::from_second(second).unwrap()
        }
        fn ended(after: i64, container: &mut Container, swap: &mut Swap) {
            swap.sent_at
                .insert("main".to_owned(), at(50) + SignedDuration::from_millis(500));
            container.last_end = Some(at(50 + after));
        }
        let run = Run {
            id: String::new(),
            started_at: at(100),
        };
        let send = || Some(Task::Send(run.clone()));
        let cases: [(Change, _, _); 10] = [
            (|_, _| (), 102, send()),
            (|it, _| it.is_ready = false, 999, None),
            (|it, _| it.proves_readiness = false, 105, None),
            (|it, _| it.proves_readiness = false, 106, send()),
            (|_, swap| swap.at = at(99), 102, None),
            (
                |_, swap| swap.signalled = ["main".to_owned()].into(),
                102,
                None,
            ),
            (|it, swap| ended(0, it, swap), 102, Some(Task::NoteDeath)),
            (|it, swap| ended(-1, it, swap), 102, send()),
            (|it, swap| ended(31, it, swap), 102, send()),
            (
                |_, swap| swap.killed = ["main".to_owned()].into(),
                102,
                None,
            ),
        ];
        for (number, (change, now, expected)) in cases.into_iter().enumerate() {
            let mut container = Container {
                name: "main".to_owned(),
                mounts: Vec::new(),
                run: Some(run.clone()),
                is_ready: true,
                proves_readiness: true,
                last_end: None,
            };
            let mut swap = Swap {
                at: at(101),
                ..Swap::default()
            };
            change(&mut container, &mut swap);
            assert_eq!(
                task(&swap, &container, false, at(now)),
                expected,
                "case {number}"
            );
        }
    }
}
