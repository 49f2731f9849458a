//! Which key signs a certificate, and how long that certificate may last.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_issuance::rotation::{CaWindow, SignerChoice};
use keyrail_pki::Authority;
use keyrail_volume::{Notice, Reason, duration::Spelled, lifetime::Cap};

use super::{ca_secret::Cas, class::AutoTls, vault::Intermediate};

pub struct Signer<'a> {
    key: Key<'a>,
    /// Of the CA in the bundle that verifies its leaves.
    pub id: &'a str,
    pub cap: Cap,
    /// The certificate must be shortened, because its CA ends too soon.
    pub is_cut: bool,
    /// Set if it is, and no successor is in sight.
    pub running_out: Option<Notice>,
}

enum Key<'a> {
    InSecret(&'a Authority),
    UnderVault(Arc<Intermediate>),
}

impl Signer<'_> {
    pub fn authority(&self) -> &Authority {
        match &self.key {
            Key::InSecret(authority) => authority,
            Key::UnderVault(intermediate) => &intermediate.authority,
        }
    }
}

impl AutoTls {
    /// The signer of a certificate that is to last `wanted`.
    pub(super) fn signer<'a>(
        &self,
        cas: &'a Cas,
        wanted: Duration,
        now: Timestamp,
        longest_in_use: impl Fn() -> Duration,
    ) -> Result<Signer<'a>, Notice> {
        let policy = &self.settings.rotation_policy;
        let mut windows = cas.windows(self.settings.is_generated);
        self.hold_back_unpublished(cas, &mut windows, now);
        let mut fault = None;
        while let Some(choice) = policy.choose(&windows, wanted, now, &longest_in_use) {
            match self.key(cas, choice.position, now) {
                Ok(key) => return Ok(self.limit(cas, key, &choice, wanted, now)),
                Err(cause) if cause.is(Reason::Starting) => return Err(cause),
                Err(cause) => {
                    fault.get_or_insert(cause);
                    do_without(&mut windows, choice.position);
                }
            }
        }
        Err(fault.unwrap_or_else(|| self.no_signer()))
    }

    fn key<'a>(&self, cas: &'a Cas, position: usize, now: Timestamp) -> Result<Key<'a>, Notice> {
        match position.checked_sub(cas.authorities.len()) {
            None => Ok(Key::InSecret(&cas.authorities[position])),
            Some(root) => self
                .intermediate(&cas.roots[root], now)
                .map(Key::UnderVault),
        }
    }

    fn limit<'a>(
        &self,
        cas: &'a Cas,
        key: Key<'a>,
        choice: &SignerChoice,
        wanted: Duration,
        now: Timestamp,
    ) -> Signer<'a> {
        let (name, secret) = (&self.name, self.settings.ca_secret());
        let running_out = |what: &str, fix: &str| {
            let message = format_args!(
                "certificates are cut short, as the {what} of SecretClass {name} ends soon: {fix}"
            );
            Notice::new(Reason::CaRunningOut, message)
        };
        let mut signer = Signer {
            id: &cas.ids[choice.position],
            cap: self.cap(choice),
            is_cut: choice.is_cut,
            running_out: (choice.is_cut && !choice.has_successor).then(|| match key {
                Key::InSecret(_) => running_out("CA", &format!("add a successor to {secret}")),
                Key::UnderVault(_) => running_out("root", "make a new one in Vault"),
            }),
            key,
        };
        if let Key::UnderVault(intermediate) = &signer.key {
            let (longest, left) = (
                intermediate.longest_certificate(),
                intermediate.time_left(now),
            );
            if longest < signer.cap.longest {
                let set_by = format!(
                    "SecretClass {name}, which allows a quarter of its intermediate's lifetime"
                );
                signer.cap = Cap { longest, set_by };
            }
            if left < wanted.min(signer.cap.longest) {
                let set_by = format!("the time left on the intermediate of SecretClass {name}");
                (signer.cap, signer.is_cut) = (
                    Cap {
                        longest: left,
                        set_by,
                    },
                    true,
                );
                signer.running_out = Some(running_out(
                    "intermediate",
                    "the class says what is wrong with Vault",
                ));
            }
        }
        signer
    }

    fn cap(&self, choice: &SignerChoice) -> Cap {
        let (name, policy) = (&self.name, &self.settings.rotation_policy);
        let set_by = if choice.is_cut {
            format!("the time left on the CA in {}", self.settings.ca_secret())
        } else if policy.longest_allowed == choice.longest {
            format!("maxCertificateLifetime of SecretClass {name}")
        } else {
            let active_life = Spelled(policy.active_life());
            format!(
                "SecretClass {name}, which allows a quarter of its CA's active life of {active_life}"
            )
        };
        Cap {
            longest: choice.longest,
            set_by,
        }
    }
}

/// Takes out a CA that cannot sign. Its successor still waits for its turn, since some volumes do
/// not trust it before then.
fn do_without(windows: &mut [CaWindow], unable: usize) {
    windows[unable].forced.retires = Some(Timestamp::MIN);
    for window in windows {
        window.starts = window.forced.signs_from.unwrap_or(window.starts);
    }
}

#[cfg(test)]
mod tests {
    use keyrail_issuance::rotation::{ForcedTimes, RotationPolicy};
    use keyrail_volume::duration::{DAY, MINUTE};

    use super::*;

    #[test]
    fn a_successor_takes_over_from_a_ca_that_cannot_sign_only_when_its_turn_has_come() {
        let at = |days: u32| Timestamp::UNIX_EPOCH + DAY * days;
        let window = |published, signs_from, retires| CaWindow {
            starts: at(published),
            published: at(published),
            expires: at(300),
            forced: ForcedTimes {
                signs_from,
                retires,
                ..ForcedTimes::default()
            },
        };
        let policy = RotationPolicy {
            lifetime: DAY * 365,
            retirement: MINUTE,
            longest_allowed: DAY,
        };
        let mut windows = [
            window(0, None, Some(at(14))),
            window(10, Some(at(12)), None),
        ];
        do_without(&mut windows, 0);
        let signer = |day| {
            policy
                .choose(&windows, MINUTE, at(day), || DAY)
                .map(|it| it.position)
        };
        assert_eq!([signer(11), signer(12)], [None, Some(1)]);
    }
}
