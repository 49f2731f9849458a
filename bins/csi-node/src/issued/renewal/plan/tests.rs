use keyrail_volume::Reason;

use super::*;
use crate::issued::fixtures::{at, times};

#[test]
fn a_volume_is_due_at_its_time_or_after_a_write_that_was_cut_off() {
    for (renew_at, is_whole, expected) in [
        (Some(101), true, false),
        (Some(100), true, true),
        (None, true, false),
        (None, false, true),
    ] {
        assert_eq!(
            is_due(&times(None, renew_at, None), is_whole, at(100)),
            expected,
            "{renew_at:?} {is_whole}"
        );
    }
}

#[test]
fn a_change_renews_a_volume_in_place_and_restarts_a_pod_only_for_a_new_ca() {
    let gone = || Notice::of(Reason::WaitingForClass, "it is gone");
    let stale = |by: Option<i64>| Ok(Freshness::Stale { by: by.map(at) });
    for (answer, renewal, expected) in [
        (Ok(Freshness::Current), Renewal::InPlace, Step::Nothing),
        (stale(None), Renewal::InPlace, Step::Renew),
        (stale(Some(50)), Renewal::InPlace, Step::Renew),
        (stale(None), Renewal::Restart, Step::Nothing),
        (
            stale(Some(50)),
            Renewal::Restart,
            Step::RestartBefore(at(50)),
        ),
        (
            Err(NotServed::PodIsDeleting),
            Renewal::InPlace,
            Step::Nothing,
        ),
        (
            Err(NotServed::Waiting(gone())),
            Renewal::InPlace,
            Step::Retry(Some(gone())),
        ),
        (
            Err(NotServed::Refused(gone())),
            Renewal::Restart,
            Step::Retry(None),
        ),
        (
            Err(NotServed::Waiting(Notice::of(Reason::Throttled, ""))),
            Renewal::InPlace,
            Step::Retry(None),
        ),
    ] {
        let case = format!("{answer:?} {renewal:?}");
        assert_eq!(after_check(answer, renewal), expected, "{case}");
    }
}

#[test]
fn a_restart_only_ever_moves_earlier_and_before_the_new_ca_signs() {
    for ((restart_at, renew_at), by, chance, expected) in [
        ((Some(800), Some(900)), 100, 0.0, Some((0, 90))),
        ((Some(800), Some(900)), 100, 1.0, Some((60, 90))),
        ((Some(10), Some(900)), 100, 1.0, Some((10, 90))),
        ((None, None), 100, 0.5, Some((30, 90))),
        ((Some(800), Some(900)), -5, 1.0, Some((0, 0))),
        ((Some(50), Some(100)), 100, 1.0, None),
    ] {
        let moved = restart_before(
            &times(restart_at, renew_at, Some(1000)),
            at(by),
            at(0),
            chance,
        );
        let seconds = |time: Option<Timestamp>| (time.unwrap().as_millisecond() + 1) / 1000;
        assert_eq!(
            moved.map(|it| (seconds(it.restart_at), seconds(it.renew_at))),
            expected,
            "{restart_at:?} by {by}"
        );
    }
}

#[test]
fn failures_back_off_but_leave_several_attempts_before_the_expiry() {
    for (failures, expires_at, chance, millis) in [
        (0, Some(8), 0.0, 300_000),
        (0, None, 1.0, 225_000),
        (1, None, 0.0, 1000),
        (4, Some(86_400), 0.0, 8000),
        (u32::MAX, Some(86_400), 0.0, 60_000),
        (9, Some(8), 0.0, 2000),
        (9, Some(1), 0.0, 500),
        (9, Some(-1), 0.0, 60_000),
    ] {
        let paused = pause(
            Duration::from_secs(300),
            &times(None, None, expires_at),
            failures,
            at(0),
            chance,
        );
        assert_eq!(
            paused,
            Duration::from_millis(millis),
            "{failures} failures, expiry at {expires_at:?}"
        );
    }
}

#[test]
fn only_the_first_failure_of_an_outage_goes_without_an_event() {
    for (reason, failures, expected) in [
        (Reason::Unavailable, 1, false),
        (Reason::Unavailable, 2, true),
        (Reason::CaLost, 1, true),
    ] {
        assert_eq!(
            is_worth_an_event(&Notice::of(reason, ""), failures),
            expected,
            "{reason:?} {failures}"
        );
    }
}

#[test]
fn a_running_pod_loses_a_file_only_with_the_secret_that_it_is_a_copy_of() {
    let names = |text: &'static str| Vec::from_iter(text.split(' ').map(FileName::known));
    for (old, new, may_be_copy, is_allowed) in [
        (
            "ca.crt tls.crt tls.key",
            "ca.crt tls.crt tls.key",
            false,
            true,
        ),
        ("ca.crt tls.crt tls.key", "tls.crt tls.key", false, true),
        ("ca.crt tls.crt tls.key", "password", false, false),
        ("user password", "password", true, true),
        ("krb5.conf keytab", "password", true, false),
        ("password", "krb5.conf keytab", true, false),
    ] {
        let (old, new) = (names(old), names(new));
        let checked = check_no_file_goes(&Vec::from_iter(&old), &new.iter().collect(), may_be_copy);
        assert_eq!(checked.is_ok(), is_allowed, "{old:?} to {new:?}");
    }
}
