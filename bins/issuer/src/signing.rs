//! Which CA signs, which are trusted, and for how long. These are pure rules.

use std::time::Duration;

use jiff::Timestamp;
use keyrail_pki::{Authority, Certificate};
use keyrail_volume::{duration::Spelled, lifetime::Cap};

use crate::class::{CaSettings, Class};

/// How long `authority` is still to be trusted. Zero once it is retired.
fn time_left(authority: &Authority, ca: &CaSettings, now: Timestamp) -> Duration {
    let until_expiry = Duration::try_from(authority.certificate().not_after().duration_since(now));
    until_expiry.unwrap_or_default().saturating_sub(ca.retirement)
}

pub fn trust_bundle(authorities: &[Authority], ca: &CaSettings, now: Timestamp) -> Vec<Certificate> {
    let trusted = authorities.iter().filter(|authority| !time_left(authority, ca, now).is_zero());
    trusted.map(|authority| authority.certificate().clone()).collect()
}

/// A successor is due halfway through the newest CA's active life.
///
/// Certificates last a quarter of that life at most. So by the time that the successor has to sign,
/// every Pod whose bundle lacks it has expired.
pub fn needs_successor(authorities: &[Authority], ca: &CaSettings, now: Timestamp) -> bool {
    authorities.iter().all(|authority| time_left(authority, ca, now) < ca.active_life() / 2)
}

pub struct Signer<'a> {
    pub authority: &'a Authority,
    pub cap: Cap,
    /// The CA ends sooner than the class would let the certificate.
    pub is_running_out: bool,
}

/// Chooses the oldest CA that outlasts the certificate, which is the one that most peers trust.
/// Failing that, the certificate is cut to fit the one that lasts longest.
pub fn signer<'a>(authorities: &'a [Authority], class: &Class, wanted: Duration, now: Timestamp) -> Option<Signer<'a>> {
    let cap = class_cap(class);
    let left = |authority: &&Authority| time_left(authority, &class.ca, now);
    let usable = || authorities.iter().filter(|ca| ca.certificate().not_before() <= now && left(ca).as_secs() > 0);
    if let Some(authority) = usable().filter(|ca| left(ca) >= wanted.min(cap.longest)).min_by_key(left) {
        return Some(Signer { authority, cap, is_running_out: false });
    }
    let authority = usable().max_by_key(left)?;
    let set_by = format!("the time left on the CA in Secret {}", class.ca.secret);
    let cap = Cap { longest: Duration::from_secs(left(&authority).as_secs()), set_by };
    Some(Signer { authority, cap, is_running_out: true })
}

fn class_cap(class: &Class) -> Cap {
    let (name, quarter) = (&class.name, class.ca.active_life() / 4);
    if class.longest_certificate <= quarter {
        Cap { longest: class.longest_certificate, set_by: format!("maxCertificateLifetime of SecretClass {name}") }
    } else {
        let life = Spelled(class.ca.active_life());
        Cap {
            longest: quarter,
            set_by: format!("SecretClass {name}, which allows a quarter of its CA's active life of {life}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use keyrail_pki::KeyType;
    use keyrail_volume::duration::DAY;
    use serde_json::json;

    use super::*;

    fn day(day: f64) -> Timestamp {
        Timestamp::UNIX_EPOCH + jiff::SignedDuration::from_hours(24).mul_f64(day)
    }

    fn class() -> Class {
        crate::class::tests::parse(json!({"caCertificateLifetime": "22d", "caCertificateRetirementDuration": "2d"}))
            .unwrap()
    }

    fn born_on(days: &[f64]) -> Vec<Authority> {
        days.iter()
            .map(|born| Authority::generate("ca", KeyType::P256, day(*born), day(born + 22.0)).unwrap())
            .collect()
    }

    #[test]
    fn a_successor_is_due_halfway_to_retirement() {
        for (born, today, is_due) in
            [(&[][..], 0.0, true), (&[0.0], 9.9, false), (&[0.0], 10.1, true), (&[0.0, 10.0], 19.0, false)]
        {
            assert_eq!(needs_successor(&born_on(born), &class().ca, day(today)), is_due, "{born:?} on {today}");
        }
    }

    #[test]
    fn the_old_ca_signs_for_as_long_as_it_outlasts_the_certificate() {
        let authorities = born_on(&[0.0, 10.0]);
        for (today, expiry_of_signer) in [(11.9, 22.0), (15.0, 22.0), (15.1, 32.0)] {
            let signer = signer(&authorities, &class(), DAY * 90, day(today)).unwrap();
            assert_eq!(
                (signer.authority.certificate().not_after(), signer.cap.longest),
                (day(expiry_of_signer), DAY * 5)
            );
        }
    }

    #[test]
    fn a_certificate_is_cut_to_fit_the_last_ca() {
        let authorities = born_on(&[0.0]);
        let last = signer(&authorities, &class(), DAY * 3, day(19.0)).unwrap();
        assert_eq!((last.cap.longest, last.is_running_out), (DAY, true));
        assert!(signer(&authorities, &class(), DAY, day(20.0)).is_none());
        assert!(signer(&authorities, &class(), DAY, day(-1.0)).is_none());
    }

    #[test]
    fn a_retired_ca_leaves_the_bundle() {
        let authorities = born_on(&[0.0, 10.0]);
        assert_eq!(trust_bundle(&authorities, &class().ca, day(19.9)).len(), 2);
        assert_eq!(trust_bundle(&authorities, &class().ca, day(20.1)), [authorities[1].certificate().clone()]);
    }
}
