//! From an order to a certificate: which CA signs it, and for how long.

use std::{ops::Range, time::Duration};

use jiff::Timestamp;
use keyrail_issuance::{Grant, rotation::CaWindow};
use keyrail_messages::issue::{Body, Revision, Times};
use keyrail_pki::{Authority, KeyType, Leaf, Usage};
use keyrail_volume::{
    Notice, Reason,
    duration::{MINUTE, Spelled},
    lifetime::{Lifetime, LifetimeRequest},
    options::{BadOption, Renewal},
};

use super::{ca_secret::Cas, class::AutoTls, signer::Signer};
use crate::backend::{
    Material,
    order::{NotServed, Order, Outcome},
};

pub(super) const GENERIC_NAME: &str = "generated certificate for pod";
const THROWAWAY_LIFETIME: Duration = MINUTE.saturating_mul(5);

impl AutoTls {
    pub(super) fn sign(&self, mut order: Order<'_>, now: Timestamp) -> Result<Outcome, NotServed> {
        let mut trust = self.trust(now).map_err(NotServed::Waiting)?;
        order.warnings.append(&mut trust.warnings);
        order.warnings.append(&mut trust.remarks);
        let wanted = match order.is_throwaway {
            true => THROWAWAY_LIFETIME,
            false => order.options.lifetime.wanted().max(self.settings.shortest),
        };
        let signer = self
            .signer(&trust.cas, wanted, now, || self.cached_longest_in_use())
            .map_err(NotServed::Waiting)?;
        let authority = signer.authority();
        if order.options.output.private_parts {
            self.fit_constraints(&mut order.grant, authority)
                .map_err(NotServed::Refused)?;
        }

        let source = format!("{} {:?}", trust.digest(), self.settings.key_type);
        let revision = Revision {
            authorities: trust.authorities,
            ..order.revision(&source)
        };
        match order.held {
            Some(held) if *held == revision => return Ok(Outcome::Unchanged),
            Some(held) => {
                return Ok(Outcome::Changed {
                    by: self.first_unknown_signer(&trust.cas, held, now),
                });
            }
            None => {}
        }

        let lifetime = self.lifetime(&mut order, &signer)?;
        // X.509 counts in whole seconds, so the times that follow from the expiry do too.
        let expiry = Timestamp::from_second((now + lifetime.valid_for).as_second()).unwrap_or(now);
        let key_type = if order.is_throwaway {
            KeyType::P256
        } else {
            self.settings.key_type
        };
        let public_key = match order
            .public_key
            .filter(|key| key.key_type() == Some(key_type))
        {
            _ if !order.options.output.private_parts => None,
            None => return Ok(Outcome::NeedsKey(key_type)),
            key => key,
        };
        let names = order
            .grant
            .names()
            .iter()
            .map(|name| name.to_string().len());
        order.charge(
            names
                .chain(trust.bundle.iter().map(|ca| ca.der().len()))
                .sum(),
        )?;

        let mut chain = Vec::new();
        if let Some(public_key) = public_key {
            let leaf = authority.sign(&Leaf {
                public_key,
                common_name: order.grant.common_name().unwrap_or(GENERIC_NAME),
                domain_components: order.grant.domain_components(),
                addresses: order.grant.names(),
                usage: Usage::Both,
                now,
                not_after: expiry,
            });
            chain.push(
                leaf.map_err(|fault| {
                    NotServed::Refused(Notice::new(Reason::SigningFailed, fault))
                })?,
            );
            chain.extend(authority.chain().cloned());
        }
        let mut times = if order.is_throwaway {
            Times::default()
        } else {
            times(&lifetime, order.renewal, expiry)
        };
        let windows = trust.cas.windows(self.settings.is_generated);
        if let Some(window) = self.settings.rotation_policy.restart_window(&windows, now) {
            restart_within(&mut times, &window, fastrand::f64());
        }
        let material = Material {
            certificate: chain.first().cloned(),
            ..Material::default()
        };
        let body = Body::Certificate {
            chain,
            trust: trust.bundle,
            password: order.password.clone(),
        };
        Ok(order.with_body(body, material, revision, times))
    }

    /// A certificate that breaks its CA's name constraints would mount, and then fail to verify.
    pub(super) fn fit_constraints(
        &self,
        grant: &mut Grant,
        authority: &Authority,
    ) -> Result<(), Notice> {
        let constraints = match &self.settings.vault {
            Some(_) => format!(
                "the name constraints of the CA of SecretClass {}",
                self.name
            ),
            None => format!(
                "the name constraints of the CA in {}",
                self.settings.ca_secret()
            ),
        };
        let refusal = |what: &str| {
            Notice::new(
                Reason::NameNotPermitted,
                format_args!("{constraints} {what}"),
            )
        };
        if !authority.permits_any_subject() {
            return Err(refusal(
                "limit a certificate's subject, which is only a common name: use a CA without directoryName constraints",
            ));
        }
        let narrowed = grant.narrow(|name| authority.permits(name), &constraints);
        narrowed.map_err(|name| {
            refusal(&format!(
                "forbid {name}: remove the scope that asks for it, or use another CA"
            ))
        })
    }

    /// The earliest time at which a CA that the revision `held` does not trust may start to sign.
    fn first_unknown_signer(
        &self,
        cas: &Cas,
        held: &Revision,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let policy = &self.settings.rotation_policy;
        let windows = cas.windows(self.settings.is_generated);
        let is_unknown = |name: &str, window: &CaWindow| match held.authorities.as_slice() {
            // An adopted volume may list no CAs. All that is known then is that it is older
            // than any forced rotation.
            [] => window.forced.signs_from.is_some(),
            known => !known.iter().any(|it| it.starts_with(name)),
        };
        let first = (cas.names().zip(&windows))
            .filter(|(name, window)| is_unknown(name, window) && policy.is_trusted(window, now))
            .map(|(_, window)| {
                policy.signs_from(window, &windows, now, policy.longest_certificate())
            })
            .min()?;
        // A CA that was replaced outright signs already. Its Pods must still not all restart in
        // the same second.
        Some(if first > now {
            first
        } else {
            now + policy.margin() * 2
        })
    }

    /// How long the certificate lasts. Where that is not what the volume asked for, the order gets
    /// a warning.
    fn lifetime(&self, order: &mut Order<'_>, signer: &Signer<'_>) -> Result<Lifetime, BadOption> {
        let cap = &signer.cap;
        if order.is_throwaway {
            let request = LifetimeRequest {
                lifetime: Some(THROWAWAY_LIFETIME),
                ..LifetimeRequest::default()
            };
            return request.grant(cap, fastrand::f64());
        }
        let (mut request, shortest) = (order.options.lifetime, self.settings.shortest);
        if signer.is_cut {
            // A CA that runs out must not make the volume's restart buffer an error.
            request.restart_buffer = request
                .restart_buffer
                .filter(|buffer| *buffer < cap.longest / 2);
        }
        if let Some(asked) = request.lifetime.filter(|asked| *asked < shortest) {
            let (asked, least, name) = (Spelled(asked), Spelled(shortest), &self.name);
            let message = format!(
                "the lifetime {asked} is raised to {least}, by minCertificateLifetime of SecretClass {name}"
            );
            order
                .warnings
                .push(Notice::new(Reason::LifetimeRaised, message));
        }
        let mut lifetime = request
            .at_least(shortest, cap)
            .grant(cap, fastrand::f64())?;
        order
            .warnings
            .extend(signer.running_out.clone().or(lifetime.cut.take()));
        Ok(lifetime)
    }
}

fn times(lifetime: &Lifetime, renewal: Renewal, expiry: Timestamp) -> Times {
    let after = |time: Duration| expiry - (lifetime.valid_for - time);
    Times {
        restart_at: (renewal == Renewal::Restart).then(|| after(lifetime.restart_after)),
        renew_at: Some(after(lifetime.renew_after(renewal))),
        expires_at: Some(expiry),
    }
}

/// Brings a later restart forward into `window`, and the renewal of last resort to its end.
///
/// `chance`, from 0 to 1, spreads the restarts. They keep clear of the start, since the restarter
/// may begin early, and of the end, so that an eviction comes before the last resort.
fn restart_within(times: &mut Times, window: &Range<Timestamp>, chance: f64) {
    if let Some(restart_at) = &mut times.restart_at {
        let length = window.end.duration_since(window.start);
        *restart_at = (*restart_at).min(window.start + length.mul_f64(0.5 + 0.4 * chance));
        times.renew_at = times.renew_at.map(|time| time.min(window.end));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_restart_volumes_times_are_brought_forward() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let times = |(restart, renewal): (Option<i64>, i64)| Times {
            restart_at: restart.map(at),
            renew_at: Some(at(renewal)),
            expires_at: Some(at(1000)),
        };
        for (planned, chance, wanted) in [
            ((None, 600), 0.0, (None, 600)),
            ((Some(800), 900), 0.0, (Some(150), 200)),
            ((Some(800), 900), 1.0, (Some(190), 200)),
            ((Some(50), 60), 0.0, (Some(50), 60)),
        ] {
            let mut planned = times(planned);
            restart_within(&mut planned, &(at(100)..at(200)), chance);
            assert_eq!(planned, times(wanted));
        }
    }
}
