use keyrail_api::{coverage::Placement, pod::Holds};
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
        let id =
            json!({"namespace": "ns", "name": format!("p-{number}"), "uid": format!("u{number}")});
        Arc::new(Pod {
            id: serde_json::from_value(id).unwrap(),
            controller: Controller::default(),
            created_at: at(0),
            restart_at: Some(at(*restart)),
            state: *state,
            has_inherited_time: false,
            holds: None,
            released_from: None,
            released_at: None,
            pinned: None,
            is_issuer: false,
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
        Step::Surge(pod) => format!("surge {}", pod.id.name),
        Step::GiveBack(pod) => format!("give back {}", pod.id.name),
        Step::Wait(pod, obstacle) => format!("{} waits: {obstacle}", pod.id.name),
    }
    .replace("p-", "p")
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
        (2, leaving(900), "p0 waits: Pod p1 of its workload is stuck"),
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

fn first(workload: &mut Workload) -> &mut Pod {
    Arc::get_mut(&mut workload.pods[0]).unwrap()
}

fn expiring(second: i64) -> Option<Holds> {
    Some(Holds {
        valid_until: Some(at(second)),
        ..Holds::default()
    })
}

fn assert_steps(workload: &Workload, cases: &[(i64, &str)]) {
    for (now, expected) in cases {
        let step = step(workload, *now);
        assert!(step.starts_with(expected), "at {now}: {step}");
    }
}

#[test]
fn a_pod_on_a_dead_node_holds_up_nobody() {
    let stuck = (0, State::Terminating { deadline: at(950) });
    let pods = [
        (1000, READY),
        (1000, READY),
        (1000, READY),
        (1000, READY),
        stuck,
    ];
    assert_steps(
        &workload(5, &pods),
        &[(1009, "p0 waits"), (1010, "evict p0")],
    );
    let mut two = workload(2, &pods[3..]);
    assert_steps(&two, &[(1010, "p0 waits: Pod p1 of its workload is stuck")]);
    first(&mut two).pinned = Some(Box::new((
        String::new(),
        Placement::new([].into(), None, Vec::new()),
    )));
    assert_steps(&two, &[(1010, "evict p0")]);
    // A broken template would take all of a DaemonSet's Pods, one after the other.
    two.pods[1] = workload(2, &[(0, READY), (9000, UNREADY)]).pods.remove(1);
    assert_steps(
        &two,
        &[(2000, "p0 waits: Pod p1 of its workload is not ready")],
    );
    two.on_dead_nodes.insert("p-1".parse().unwrap());
    assert_steps(&two, &[(2000, "evict p0")]);
    // Its place is not that of a Pod that has just been evicted.
    assert_steps(
        &workload(6, &pods),
        &[(1010, "p0 waits: its workload has 4 of 6")],
    );
}

#[test]
fn no_pod_goes_that_its_controller_would_not_make_again() {
    let ordered = |pods: &[_]| Workload {
        strategy: Strategy::Ordered,
        ..workload(5, pods)
    };
    let (due, later, broken) = ((1000, READY), (9000, READY), (9000, UNREADY));
    let blocked = "p2 waits: its StatefulSet would not replace it while Pod p0";
    assert_steps(
        &ordered(&[broken, later, due, later, later]),
        &[(2000, blocked)],
    );
    assert_steps(
        &ordered(&[later, due, broken, (900, READY), later]),
        &[(2000, "evict p1")],
    );

    let mut daemons = workload(3, &[(900, READY), due, later]);
    daemons
        .shut_out
        .insert("p-0".parse().unwrap(), "gpu".to_owned());
    assert_steps(
        &daemons,
        &[(950, "p0 waits: its DaemonSet"), (1000, "evict p1")],
    );
}

#[test]
fn a_pod_stays_while_no_successor_could_start_until_its_certificate_expires() {
    let mut workload = workload(2, &[(1000, READY), (9000, READY)]);
    workload.lacks_issuer = true;
    assert_steps(&workload, &[(1000, "evict p0")]);
    first(&mut workload).holds = expiring(2000);
    assert_steps(
        &workload,
        &[(1999, "p0 waits: no issuer"), (2000, "evict p0")],
    );
    workload.lacks_issuer = false;
    assert_steps(&workload, &[(1000, "evict p0")]);
    first(&mut workload).holds.as_mut().unwrap().obstacle = Some("CaLost".to_owned());
    assert_steps(
        &workload,
        &[(1999, "p0 waits: a new Pod would not"), (2000, "evict p0")],
    );
}

#[test]
fn a_deployment_that_would_be_left_with_none_gets_the_successor_first() {
    let (due, later) = ((1000, READY), (9000, READY));
    for (strategy, pods, now, expected) in [
        (Strategy::Surge, &[due][..], 1000, "surge p0"),
        (Strategy::Surge, &[due, later], 1000, "evict p0"),
        (Strategy::Surge, &[(1000, UNREADY)], 1000, "evict p0"),
        (Strategy::Surge, &[due, (9000, UNREADY)], 1000, "p0 waits"),
        (Strategy::Surge, &[due, (9000, UNREADY)], 1501, "surge p0"),
        (Strategy::Plain, &[due], 1000, "evict p0"),
        (
            Strategy::SurgeLater,
            &[due],
            1974,
            "p0 waits: it is the only ready Pod",
        ),
        (Strategy::SurgeLater, &[due], 1975, "evict p0"),
    ] {
        let mut workload = Workload {
            strategy,
            ..workload(pods.len(), pods)
        };
        first(&mut workload).holds = expiring(2000);
        assert_steps(&workload, &[(now, expected)]);
    }
}

#[test]
fn a_released_pod_goes_when_its_successor_is_ready_or_shortly_before_it_would_fail() {
    let released = |replicas, pods: &[_], holds| {
        let mut workload = workload(replicas, pods);
        let pod = first(&mut workload);
        (pod.released_from, pod.released_at) = (Some(String::new()), Some(at(1000)));
        pod.holds = holds;
        workload
    };
    let (old, waits) = (
        (1000, READY),
        "p0 waits: its successor has not become ready",
    );
    assert_steps(
        &released(1, &[old, (9000, READY)], None),
        &[(1001, "evict p0")],
    );
    assert_steps(&released(0, &[old], None), &[(1001, "give back p0")]);
    let mut alone = released(1, &[old], expiring(1010));
    assert_steps(&alone, &[(1029, "nothing"), (1030, "give back p0")]);
    alone.refuses_writes = true;
    assert_steps(&alone, &[(1030, "evict p0")]);
    assert_steps(
        &released(1, &[old, (9000, UNREADY)], None),
        &[(1029, "nothing"), (99_999, waits)],
    );
    let mut stuck = released(1, &[old, (9000, UNREADY)], expiring(2000));
    assert_steps(&stuck, &[(1974, waits), (1975, "evict p0")]);
    stuck.lacks_issuer = true;
    assert_steps(&stuck, &[(1999, "p0 waits: no issuer"), (2000, "evict p0")]);
}

#[test]
fn a_pod_that_was_given_back_tries_again_until_its_last_chance() {
    let mut workload = workload(1, &[(1000, READY)]);
    workload.strategy = Strategy::Surge;
    let pod = first(&mut workload);
    (pod.released_at, pod.holds) = (Some(at(1000)), expiring(2000));
    assert_steps(
        &workload,
        &[
            (1599, "p0 waits: its successor"),
            (1600, "surge p0"),
            (1975, "evict p0"),
        ],
    );
}
