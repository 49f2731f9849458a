use super::*;
use crate::issued::fixtures::{at, times};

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
