//! From an order to a certificate: which CA signs it, and for how long.

use std::{ops::Range, time::Duration};

use jiff::Timestamp;
use keyrail_issuance::Grant;
use keyrail_messages::{
    follow::Anchors,
    issue::{Body, Times},
};
use keyrail_pki::{Authority, Certificate, KeyType, Leaf, PublicKey, Usage};
use keyrail_volume::{
    Notice, Reason,
    duration::{MINUTE, Spelled},
    lifetime::{Lifetime, LifetimeRequest},
    options::{BadOption, Renewal},
};

use super::{class::AutoTls, revision::is_current, signer::Signer};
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

        let own = Some(&signer).filter(|_| order.options.output.private_parts);
        let revision = self.revision(&order.grant, &order.password_version, own, &trust, now);
        match order.held {
            Some(held) if is_current(held, &revision) => return Ok(Outcome::Unchanged),
            Some(held) => {
                let cas = self.for_nodes(&trust, trust.revision(now), Anchors::Bundle(Vec::new()));
                let by = cas.first_unknown_signer(&held.authorities, now);
                return Ok(Outcome::Changed { by });
            }
            None => {}
        }

        let lifetime = self.lifetime(&mut order, &signer)?;
        let expiry = whole_seconds(now + lifetime.valid_for);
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

        let chain = match public_key {
            Some(key) => sign_leaf(authority, &order.grant, key, now..expiry)?,
            None => Vec::new(),
        };
        let mut times = if order.is_throwaway {
            Times::default()
        } else {
            times(&lifetime, order.renewal(), expiry)
        };
        let windows = trust.cas.windows(self.settings.is_generated);
        if let Some(window) = self.settings.rotation_policy.restart_window(&windows, now) {
            restart_within(&mut times, &window, fastrand::f64());
        }
        let material = Material::of_chain(&chain);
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
        let fix = match &self.settings.vault {
            Some(_) => "permit them in ca.vault and in Vault's CA",
            None => "use a CA that permits them",
        };
        let narrowed = grant.narrow(|name| authority.permits(name), &constraints, fix);
        narrowed.map_err(|name| {
            refusal(&format!(
                "forbid {name}: remove the scope or name that asks for it, or use another CA"
            ))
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

/// A certificate for the grant's names, and then the CA's chain. It is backdated from the start of
/// `validity`.
pub(super) fn sign_leaf(
    authority: &Authority,
    grant: &Grant,
    public_key: &PublicKey,
    validity: Range<Timestamp>,
) -> Result<Vec<Certificate>, NotServed> {
    chain_of(authority, &leaf(grant, public_key, validity))
}

pub(super) fn leaf<'a>(
    grant: &'a Grant,
    public_key: &'a PublicKey,
    validity: Range<Timestamp>,
) -> Leaf<'a> {
    Leaf {
        public_key,
        common_name: grant.common_name().unwrap_or(GENERIC_NAME),
        domain_components: grant.domain_components(),
        addresses: grant.names(),
        usage: Usage::Both,
        now: validity.start,
        not_after: validity.end,
    }
}

pub(super) fn chain_of(
    authority: &Authority,
    leaf: &Leaf<'_>,
) -> Result<Vec<Certificate>, NotServed> {
    let leaf = authority.sign(leaf);
    let leaf =
        leaf.map_err(|fault| NotServed::Refused(Notice::new(Reason::SigningFailed, fault)))?;
    Ok([leaf]
        .into_iter()
        .chain(authority.chain().cloned())
        .collect())
}

/// Certificates and tokens count in whole seconds, so the times that follow from theirs do too.
pub(super) fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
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
