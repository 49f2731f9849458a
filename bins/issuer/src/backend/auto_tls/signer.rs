//! Which key signs a certificate, and how long that certificate may last.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keyrail_issuance::rotation::{CaWindow, SignerChoice};
use keyrail_pki::Authority;
use keyrail_volume::{Notice, Reason, duration::Spelled, lifetime::Cap};

use super::{ca_secret::Cas, class::AutoTls, vault::Intermediate};

pub struct Signer<'a> {
    key: Key<'a>,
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
        let mut fault = None;
        while let Some(choice) = policy.choose(&windows, wanted, now, &longest_in_use) {
            match self.key(cas, choice.position, now) {
                Ok(key) => return Ok(self.limit(key, &choice, wanted, now)),
                Err(cause) if cause.is(Reason::Starting) => return Err(cause),
                Err(cause) => {
                    fault.get_or_insert(cause);
                    do_without(&mut windows, choice.position, policy.margin());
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
            Notice::new("CaRunningOut", message)
        };
        let mut signer = Signer {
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

/// Takes out a CA that cannot sign. Mounts must not stop until its successor's turn, so that one
/// signs as soon as the volumes that are renewed in place have it.
fn do_without(windows: &mut [CaWindow], unable: usize, margin: Duration) {
    windows[unable].forced.retires = Some(Timestamp::MIN);
    for window in windows {
        if let Some(turn) = &mut window.forced.signs_from {
            *turn = (window.published + margin * 2).min(*turn);
            window.starts = *turn;
        }
    }
}
