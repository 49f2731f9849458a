use keyrail_volume::duration::DAY;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;

const POLICY: RotationPolicy = RotationPolicy {
    lifetime: DAY.saturating_mul(22),
    retirement: DAY.saturating_mul(2),
    longest_allowed: DAY.saturating_mul(15),
};

fn day(day: f64) -> Timestamp {
    Timestamp::UNIX_EPOCH + jiff::SignedDuration::from_hours(24).mul_f64(day)
}

fn born(policy: &RotationPolicy, at: Timestamp) -> CaWindow {
    CaWindow {
        starts: at,
        published: at,
        expires: at + policy.lifetime,
        forced: ForcedTimes::default(),
    }
}

fn choose(born_on: &[f64], wanted: u32, today: f64) -> Option<(usize, Duration)> {
    let cas: Vec<_> = born_on.iter().map(|on| born(&POLICY, day(*on))).collect();
    POLICY
        .choose(&cas, DAY * wanted, day(today), || DAY * 5)
        .map(|choice| (choice.position, choice.longest))
}

#[test]
fn a_successor_is_due_halfway_to_retirement() {
    for (born_on, today, is_due) in [
        (&[][..], 0.0, true),
        (&[0.0], 9.9, false),
        (&[0.0], 10.0, true),
        (&[0.0, 10.0], 19.0, false),
    ] {
        let cas: Vec<_> = born_on.iter().map(|on| born(&POLICY, day(*on))).collect();
        assert_eq!(
            POLICY.needs_successor(&cas, day(today)),
            is_due,
            "{born_on:?} on {today}"
        );
    }
}

#[test]
fn a_pod_that_mounts_a_stolen_ca_is_restarted_soon_after_its_withdrawal() {
    // Each rotation is its first day, and the days that it may take.
    for (rotations, today, window) in [
        (&[][..], 2.5, None),
        (&[(1.0, None)], 2.5, None),
        (&[(1.0, Some(2))], 1.0, Some((3.0, 4.0))),
        (&[(1.0, Some(2))], 2.5, Some((3.0, 4.0))),
        (&[(1.0, Some(2))], 3.0, None),
        (&[(1.0, Some(2)), (1.75, Some(2))], 2.0, Some((3.0, 4.0))),
        (&[(1.0, None), (7.0, Some(1))], 7.5, Some((8.0, 8.5))),
    ] {
        let mut stolen = born(&POLICY, day(0.0));
        for (begins, days) in rotations {
            let rotation = POLICY.force(DAY * 5, days.map(|it| DAY * it), day(*begins));
            rotation.retire(&mut stolen.forced);
        }
        assert_eq!(
            POLICY.restart_window(&[stolen], day(today)),
            window.map(|(from, to)| day(from)..day(to)),
            "{rotations:?} on {today}"
        );
    }
}

#[test]
fn pods_of_days_eleven_point_nine_and_fifteen_get_the_same_signer() {
    for (today, signer) in [(11.9, 0), (15.0, 0), (15.1, 1)] {
        assert_eq!(
            choose(&[0.0, 10.0], 90, today),
            Some((signer, DAY * 5)),
            "on {today}"
        );
    }
}

#[test]
fn a_certificate_is_cut_to_fit_the_last_ca() {
    assert_eq!(choose(&[0.0], 3, 19.0), Some((0, DAY)));
    assert_eq!(
        [choose(&[0.0], 1, 20.0), choose(&[0.0], 1, -1.0)],
        [None, None]
    );
}

#[test]
fn a_late_successor_signs_halfway_to_the_old_cas_end() {
    assert_eq!(choose(&[0.0, 17.0], 5, 18.0), Some((0, DAY * 2)));
    assert_eq!(choose(&[0.0, 17.0], 5, 18.5), Some((1, DAY * 5)));
}

#[test]
fn a_hurried_rotation_does_not_make_a_waiting_successor_sign() {
    let mut cas = [0.0, 10.0, 12.0].map(|on| born(&POLICY, day(on)));
    let rotation = POLICY.force(DAY * 5, Some(DAY), day(12.0));
    rotation.retire(&mut cas[0].forced);
    rotation.retire(&mut cas[1].forced);
    cas[2].forced = rotation.successor();
    for (today, signer) in [(12.0, 0), (12.4, 0), (12.5, 2)] {
        let choice = POLICY.choose(&cas, DAY * 5, day(today), || DAY * 5);
        assert_eq!(choice.unwrap().position, signer, "on {today}");
    }
}

#[derive(Clone, Debug)]
enum Step {
    /// Time passes, as a share of the active life, with the Lease holder at work or away.
    Pass(f64, bool),
    /// A Pod starts that asks for this share.
    Issue(f64),
    Rotate,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => (0.0..0.15, prop::bool::weighted(0.7)).prop_map(|(share, is_kept)| Step::Pass(share, is_kept)),
        1 => (0.3..1.2).prop_map(|outage| Step::Pass(outage, false)),
        8 => (0.001..0.4).prop_map(Step::Issue),
        1 => Just(Step::Rotate),
    ]
}

struct Issued {
    signer: usize,
    bundle: Vec<usize>,
    lifetime: Duration,
    expires: Timestamp,
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::with_cases(1500) })]

    #[test]
    fn any_two_valid_leaves_trust_each_other(active in 60..40_000_000_u64, retirement in 0..200_000_u64, allowed in 0.01..0.5, steps in vec(step(), 1..90)) {
        let (active, retirement) = (Duration::from_secs(active), Duration::from_secs(retirement));
        let policy = RotationPolicy { lifetime: active + retirement, retirement, longest_allowed: active.mul_f64(allowed) };
        let (mut now, mut cas, mut leaves) = (day(0.0), vec![born(&policy, day(0.0))], Vec::<Issued>::new());
        let is_late = |cas: &[CaWindow], now| cas.iter().all(|it| policy.time_left(it, now) < policy.longest_certificate() * 2 + policy.margin());
        let mut was_late = false;
        for step in steps {
            now += Duration::from_millis(1);
            leaves.retain(|leaf| now < leaf.expires);
            let in_use = leaves.iter().map(|leaf| leaf.lifetime).max().unwrap_or_default();
            match step {
                Step::Pass(share, is_kept) => {
                    now += active.mul_f64(share);
                    if is_kept && policy.needs_successor(&cas, now) {
                        was_late |= is_late(&cas, now);
                        cas.push(born(&policy, now));
                    }
                }
                Step::Rotate => {
                    was_late |= is_late(&cas, now);
                    let rotation = policy.force(in_use, None, now);
                    cas.iter_mut().for_each(|ca| rotation.retire(&mut ca.forced));
                    cas.push(CaWindow { forced: rotation.successor(), ..born(&policy, now) });
                }
                Step::Issue(share) => {
                    // A volume is renewed, or its Pod restarted, by the time that it is told. Only
                    // an outage makes that early.
                    let is_replaced = |leaf: &Issued| {
                        let mut unknown = (0..cas.len()).filter(|it| !leaf.bundle.contains(it) && policy.is_trusted(&cas[*it], now));
                        unknown.any(|it| policy.signs_from(&cas[it], &cas, now, in_use) <= now)
                    };
                    prop_assert!(was_late || !leaves.iter().any(is_replaced));
                    leaves.retain(|leaf| !is_replaced(leaf));
                    let Some(choice) = policy.choose(&cas, active.mul_f64(share), now, || in_use) else {
                        prop_assert!(cas.iter().any(|ca| policy.time_left(ca, now).as_secs() == 0));
                        continue;
                    };
                    let lifetime = active.mul_f64(share).min(choice.longest);
                    let bundle = (0..cas.len()).filter(|position| policy.is_trusted(&cas[*position], now)).collect();
                    let leaf = Issued { signer: choice.position, bundle, lifetime, expires: now + lifetime };
                    for other in &leaves {
                        prop_assert!(other.bundle.contains(&leaf.signer) && leaf.bundle.contains(&other.signer));
                    }
                    leaves.push(leaf);
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn nothing_changes_between_two_milestones(
        cas in vec((0.0..30.0, proptest::option::of(0.0..12.0), proptest::option::of(0.0..25.0)), 1..4),
        today in 0.0..50.0,
        share in 0.0..1.0,
    ) {
        let window = |&(on, signs, retires): &(f64, Option<f64>, Option<f64>)| CaWindow {
            forced: ForcedTimes {
                signs_from: signs.map(|after| day(on + after)),
                retires: retires.map(|after| day(on + after)),
                ..ForcedTimes::default()
            },
            ..born(&POLICY, day(on))
        };
        let (cas, now): (Vec<_>, _) = (cas.iter().map(window).collect(), day(today));
        let longest = POLICY.longest_certificate();
        let state = |now| {
            let trusted: Vec<_> = cas.iter().map(|ca| POLICY.is_trusted(ca, now)).collect();
            let choice = POLICY.choose(&cas, longest, now, || longest);
            let signer = choice.map(|it| (it.position, it.is_cut, it.has_successor));
            (trusted, POLICY.needs_successor(&cas, now), signer)
        };
        let next = POLICY.milestones(&cas, now).into_iter().filter(|it| *it >= now).min();
        let gap = next.unwrap_or(day(100.0)).duration_since(now);
        prop_assert_eq!(state(now), state(now + gap.mul_f64(share)));
    }
}

#[test]
fn a_successor_that_is_held_back_signs_only_once_the_old_ca_is_withdrawn() {
    let (day, start) = (DAY, Timestamp::UNIX_EPOCH);
    let policy = RotationPolicy {
        lifetime: day * 365,
        retirement: MINUTE,
        longest_allowed: day,
    };
    let ca = |starts: Timestamp, forced| CaWindow {
        starts,
        published: starts,
        expires: starts + day * 365,
        forced,
    };
    let (times, mut old) = (
        policy.force(day, Some(MINUTE * 10), start + day),
        ForcedTimes::default(),
    );
    times.retire(&mut old);
    for (is_published, minute, signer) in [(true, 6, 1), (false, 6, 0), (false, 10, 1)] {
        let (mut cas, now) = (
            [ca(start, old), ca(start + day, times.successor())],
            start + day + MINUTE * minute,
        );
        policy.prefer(&mut cas, [true, is_published], now);
        assert_eq!(
            policy.choose(&cas, day, now, || day).unwrap().position,
            signer
        );
    }
}
