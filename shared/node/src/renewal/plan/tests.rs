use keyrail_messages::follow::Withdrawal;
use keyrail_volume::Reason;

use super::*;
use crate::fixtures::{at, signed, trust};

fn times(renew_at: Option<i64>, expires_at: Option<i64>) -> Times {
    Times {
        restart_at: None,
        renew_at: renew_at.map(at),
        expires_at: expires_at.map(at),
    }
}

#[test]
fn a_volume_is_due_at_its_time_or_after_a_write_that_was_cut_off() {
    for (renew_at, is_whole, expected) in [
        (Some(101), true, false),
        (Some(100), true, true),
        (None, true, false),
        (None, false, true),
    ] {
        assert_eq!(
            is_due(&times(renew_at, None), is_whole, at(100)),
            expected,
            "{renew_at:?} {is_whole}"
        );
    }
}

#[test]
fn a_change_renews_a_volume_unless_its_pod_has_a_restart_time() {
    let gone = || Notice::new(Reason::WaitingForClass, "it is gone");
    let kept = Step::Keep {
        sources: None,
        password: None,
    };
    for (answer, renewal, expected) in [
        (Ok(Freshness::UNCHANGED), Renewal::InPlace, kept),
        (
            Ok(Freshness::Postponed),
            Renewal::Restart,
            Step::Retry(None),
        ),
        (Ok(Freshness::Stale), Renewal::InPlace, Step::Renew),
        (Ok(Freshness::Stale), Renewal::Restart, Step::AwaitRestart),
        (
            Err(NotServed::PodIsDeleting),
            Renewal::InPlace,
            Step::AwaitRestart,
        ),
        (
            Err(NotServed::Waiting(gone())),
            Renewal::InPlace,
            Step::Retry(Some(gone())),
        ),
        (
            Err(NotServed::Refused(gone())),
            Renewal::Restart,
            Step::Retry(Some(gone())),
        ),
        (
            Err(NotServed::Waiting(Notice::new(Reason::Throttled, ""))),
            Renewal::InPlace,
            Step::Retry(None),
        ),
    ] {
        let case = format!("{answer:?} {renewal:?}");
        assert_eq!(after_check(answer, &held(renewal)), expected, "{case}");
    }
    // A copy, and one that was adopted.
    for (digest, expected) in [("1", Step::Renew), ("", Step::AwaitRestart)] {
        let mut copy = held(Renewal::Restart);
        (copy.times, copy.revision.digest) = (Times::default(), digest.to_owned());
        assert_eq!(after_check(Ok(Freshness::Stale), &copy), expected);
    }
}

#[test]
fn failures_back_off_but_leave_several_attempts_before_the_expiry() {
    for (failures, expires_at, chance, millis) in [
        (1, None, 1.0, 750),
        (1, None, 0.0, 1000),
        (4, Some(86_400), 0.0, 8000),
        (u32::MAX, Some(86_400), 0.0, 60_000),
        (9, Some(8), 0.0, 2000),
        (9, Some(1), 0.0, 500),
        (9, Some(-1), 0.0, 60_000),
    ] {
        let paused = pause(&times(None, expires_at), failures, at(0), chance);
        assert_eq!(
            paused,
            Duration::from_millis(millis),
            "{failures} failures, expiry at {expires_at:?}"
        );
    }
}

#[test]
fn a_short_outage_goes_without_an_event() {
    for (reason, failures, is_due, expected) in [
        (Reason::KeyrailUnavailable, 1, true, false),
        (Reason::KeyrailUnavailable, 2, true, true),
        (Reason::KeyrailUnavailable, 7, false, false),
        (Reason::KeyrailUnavailable, 8, false, true),
        (Reason::CaLost, 1, false, true),
    ] {
        assert_eq!(
            is_worth_an_event(&Notice::new(reason, ""), failures, is_due),
            expected,
            "{reason:?} {failures}"
        );
    }
}

/// Signed by the CA `a`, and trusting only that. It is due at 600 s, and expires at 900.
fn held(renewal: Renewal) -> Held {
    let revision = signed("a", &trust(5, &[("a", 0, 5000)]));
    Held {
        renewal,
        ..Held::new("tls".parse().ok(), times(Some(600), Some(900)), revision)
    }
}

#[test]
fn new_trust_takes_a_signature_only_if_it_does_not_verify_the_certificate() {
    use Renewal::{InPlace, Restart};
    let (a, b) = (("a", 0, 5000), ("b", 100, 9000));
    for (renewal, version, cas, expected) in [
        (InPlace, 6, &[a][..], Some(TrustStep::Nothing)),
        (InPlace, 4, &[a], Some(TrustStep::Nothing)),
        (InPlace, 6, &[a, b], Some(TrustStep::Write)),
        (InPlace, 6, &[b], Some(TrustStep::Renew)),
        (InPlace, 4, &[a, b], None),
        (InPlace, 4, &[b], None),
        (Restart, 6, &[a, b], Some(TrustStep::Nothing)),
        (Restart, 6, &[b], Some(TrustStep::Nothing)),
    ] {
        let (held, trust) = (held(renewal), trust(version, cas));
        let step = (!is_outdated(&trust, &held)).then(|| on_trust(&held, &trust));
        assert_eq!(
            step, expected,
            "{renewal:?} under {cas:?} of version {version}"
        );
    }
}

#[test]
fn a_certificate_is_renewed_while_the_successor_signs_and_its_own_ca_is_still_trusted() {
    let hurried = [("a", 0, 200), ("b", 100, 9000)];
    for (cas, since, chance, expected) in [
        (&[("a", 0, 900), ("b", 100, 9000)][..], 0, 0.0, (600, 900)),
        (&hurried, 0, 0.0, (105, 200)),
        (&hurried, 0, 1.0, (125, 200)),
        // csi-node has started late, or a replica that lags has signed with the old CA again.
        (&hurried, 160, 1.0, (170, 200)),
        (&hurried, 300, 1.0, (300, 200)),
        // An earlier successor goes with it.
        (
            &[("a", 0, 200), ("b", 50, 200), ("c", 100, 9000)],
            0,
            0.0,
            (105, 200),
        ),
        (&[("a", 0, 200)], 0, 0.0, (10, 200)),
        (&[("a", 0, 800), ("b", 700, 9000)], 0, 0.0, (600, 800)),
    ] {
        let planned = times_under(&held(Renewal::InPlace), &trust(6, cas), at(since), chance);
        let expected = times(Some(expected.0), Some(expected.1));
        assert_eq!(planned, expected, "{cas:?} since {since}");
    }
    // It is signed after the rotation was called off, which the node has not heard.
    let own = held(Renewal::InPlace);
    assert_eq!(
        times_under(&own, &trust(4, &hurried), at(0), 0.0),
        own.times
    );

    // It was cut to end with its CA.
    let mut on_demand = trust(6, &[("a", 0, 900), ("b", 100, 9000)]);
    on_demand.cas[1].withdrawal = Some(Withdrawal {
        at: at(900),
        dropped_by: at(1700),
    });
    let planned = times_under(&own, &on_demand, at(0), 0.0);
    assert_eq!(planned, times(Some(140), Some(900)));
}

#[test]
fn a_pod_that_is_not_restarted_gets_new_files_before_a_ca_signs_that_it_lacks() {
    for (version, signs_from, renew_at) in [(6, 100, 90), (6, 600, 600), (6, -5, 18), (4, 100, 600)]
    {
        let trust = trust(version, &[("a", 0, 5000), ("b", signs_from, 9000)]);
        let planned = times_under(&held(Renewal::Restart), &trust, at(0), 0.0);
        assert_eq!(planned, times(Some(renew_at), Some(900)), "{signs_from}");
    }
}

#[test]
fn a_volume_is_checked_only_if_its_class_cannot_speak_for_it() {
    let known = |digest: &str| Sources::Known(digest.to_owned());
    let with_listeners = |renewal| Held {
        has_listeners: true,
        ..held(renewal)
    };
    let plain = || held(Renewal::InPlace);
    let adopted = Held::new(None, Times::default(), Default::default());
    for (number, (held, checked, sources, expected)) in [
        (plain(), None, Sources::Unasked, false),
        (plain(), None, known("1"), false),
        (plain(), None, known("2"), true),
        (plain(), Some("2"), known("2"), false),
        (plain(), Some("2"), known("1"), true),
        (plain(), None, Sources::Faulty, true),
        (adopted, None, known("1"), true),
        (with_listeners(Renewal::InPlace), None, known("1"), true),
        (with_listeners(Renewal::Restart), None, known("1"), false),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(
            needs_check(&held, checked, &sources),
            expected,
            "case {number}"
        );
    }
}

#[test]
fn content_that_is_due_is_in_danger_only_near_its_expiry() {
    for (renew_at, expires_at, is_whole, expected) in [
        (0, Some(28_800), true, false),
        (0, Some(599), true, true),
        (0, None, true, true),
        (1, Some(2), true, false),
        (1, Some(28_800), false, true),
    ] {
        let held = Held {
            times: times(Some(renew_at), expires_at),
            is_whole,
            ..held(Renewal::InPlace)
        };
        assert_eq!(is_in_danger(&held, at(0)), expected, "{:?}", held.times);
    }
}
