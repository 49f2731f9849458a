//! From a grant to an SVID of either kind.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keyrail_issuance::Grant;
use keyrail_messages::svids::{IssueX509Svid, JwtSvid, SvidRevision, X509Answer, X509Svid};
use keyrail_runtime::clock;
use keyrail_spiffe::{
    Audiences, SpiffeId,
    jwt::{self, Claims},
};
use keyrail_volume::{
    Notice, Reason, address::Address, keys, lifetime::LifetimeRequest, options::Options,
    scope::Scope,
};

use super::{SpiffeClass, for_sockets};
use crate::{
    backend::{
        Material, NotServed,
        auto_tls::{
            revision::is_current,
            sign::{sign_leaf, whole_seconds},
        },
        material::Token,
    },
    rate_limit::Meter,
};

impl SpiffeClass<'_> {
    /// The options of a volume whose certificate is an SVID. `for_names` are those that it has to ask
    /// for DNS names with. Without any, the ID is its only name.
    pub fn options(self, for_names: &BTreeMap<String, String>) -> Result<Options, Notice> {
        let fixed = [
            (keys::CLASS, self.tls.name.as_str()),
            (keys::SPIFFE, "true"),
        ];
        let no_short_names = for_names.is_empty().then_some((keys::SHORT_NAMES, "false"));
        let asked = for_names.iter().map(|(key, value)| (&**key, &**value));
        let options = Options::parse(&asked.chain(fixed).chain(no_short_names).collect())?;
        match options
            .scopes
            .iter()
            .any(|it| matches!(it, Scope::ListenerVolume(_)))
        {
            true => Err(Notice::new(
                Reason::InvalidOption,
                "a socket cannot have a listener's names: use the scopes service, pod and node",
            )),
            false => Ok(options),
        }
    }

    /// The answer comes with what the record is to say of it.
    pub async fn x509_svid(
        self,
        mut grant: Grant,
        question: &IssueX509Svid,
        meter: &Meter<'_>,
    ) -> Result<(X509Answer, Option<Material>), NotServed> {
        let tls = self.tls;
        tokio::join!(self.warm_up(), tls.warm_up());
        // A socket is not renewed when its Pod gets an address.
        grant.leave_out_ip_addresses();
        let (id, now) = (id_in(&grant)?, clock::now());
        let further = self.further_trust(now).map_err(NotServed::Waiting)?;
        let trust = tls.trust(now).map_err(NotServed::Waiting)?;
        let wanted = self.settings.x509_lifetime.max(tls.settings.shortest);
        let signer = tls.signer(&trust.cas, wanted, now, || tls.cached_longest_in_use());
        let signer = signer.map_err(NotServed::Waiting)?;
        tls.fit_constraints(&mut grant, signer.authority())
            .map_err(NotServed::Refused)?;
        let mut revision = tls.revision(&grant, "", Some(&signer), &trust, now);
        if let Some(signed) = &mut revision.signed {
            self.add_to(&mut signed.trust, &further);
        }
        if let Some(held) = &question.check {
            let follows = held.certificate.signed.is_some();
            let has_bundles = (follows || held.bundles == further.version)
                && held.is_root_ca_all != Some(!self.settings.is_root_ca_all);
            return Ok(
                match has_bundles && is_current(&held.certificate, &revision) {
                    true => (X509Answer::Unchanged, None),
                    false => (X509Answer::Changed, None),
                },
            );
        }

        let (key_type, key) = (tls.settings.key_type, question.public_key.as_ref());
        let Some(key) = key.filter(|it| it.key_type() == Some(key_type)) else {
            return Ok((X509Answer::NeedsKey(key_type), None));
        };
        let size: usize = trust.bundle.iter().map(|ca| ca.der().len()).sum();
        let charged = meter.charge(size + further.federation.length);
        charged.map_err(NotServed::Waiting)?;
        let request = LifetimeRequest {
            lifetime: Some(wanted),
            ..LifetimeRequest::default()
        };
        let request = request.at_least(tls.settings.shortest, &signer.cap);
        let expiry = whole_seconds(now + request.grant(&signer.cap, fastrand::f64())?.valid_for);
        let chain = sign_leaf(signer.authority(), &grant, key, now..expiry)?;
        let material = Material {
            certificate: chain.first().cloned(),
            ..Material::default()
        };
        let warnings = [
            grant.warnings(),
            &further.warnings,
            &trust.warnings,
            &trust.remarks,
        ];
        let warnings = warnings.into_iter().flatten().chain(&signer.running_out);
        let (cas, withheld) = for_sockets(&trust);
        let svid = X509Svid {
            id,
            class: tls.name.clone(),
            chain,
            bundles: self.bundles(cas, &further, now),
            warnings: warnings.cloned().chain(withheld).collect(),
            revision: SvidRevision {
                certificate: revision,
                bundles: further.version,
                is_root_ca_all: Some(self.settings.is_root_ca_all),
            },
            renew_at: halfway(now, expiry),
        };
        Ok((X509Answer::Issued(Box::new(svid)), Some(material)))
    }

    /// `subject` is the ID that the workload named, if any.
    pub async fn jwt_svid(
        self,
        grant: &Grant,
        audiences: &Audiences,
        subject: Option<&SpiffeId>,
        meter: &Meter<'_>,
    ) -> Result<(JwtSvid, Material), NotServed> {
        let id = id_in(grant)?;
        if let Some(other) = subject.filter(|it| **it != id) {
            let cause = format_args!(
                "the Pod is {id}, and asks for a token of {other}: name its own ID, or none"
            );
            return Err(NotServed::Refused(Notice::new(Reason::Forbidden, cause)));
        }
        meter.charge(0).map_err(NotServed::Waiting)?;
        self.warm_up().await;
        let (keys, now) = (self.jwt_keys().map_err(NotServed::Waiting)?, clock::now());
        let (key, turn) = keys
            .signer(now)
            .ok_or_else(|| NotServed::Waiting(self.waiting_for_key()))?;
        let expiry = turn
            .retires
            .unwrap_or(Timestamp::MAX)
            .min(now + self.settings.schedule.token_lifetime);
        let claims = Claims {
            sub: id.clone(),
            aud: audiences.clone(),
            iat: whole_seconds(now),
            exp: whole_seconds(expiry),
            iss: self.settings.issuer.clone(),
            jti: jwt::random_id().map_err(signing_failed)?,
        };
        let svid = JwtSvid {
            id,
            token: key.sign(&claims).map_err(signing_failed)?.into(),
            renew_at: halfway(now, claims.exp),
            expires_at: claims.exp,
        };
        let material = Material {
            token: Some(Token::new(claims, key.public())),
            ..Material::default()
        };
        Ok((svid, material))
    }
}

fn id_in(grant: &Grant) -> Result<SpiffeId, NotServed> {
    let mut uris = grant
        .names()
        .iter()
        .filter(|it| matches!(it, Address::Uri(_)));
    match (uris.next(), uris.next()) {
        (Some(Address::Uri(uri)), None) => uri.parse().map_err(signing_failed),
        _ => Err(signing_failed(
            "an SVID must have a SPIFFE ID as its only URI",
        )),
    }
}

/// SVIDs are short, and half of one leaves time to sit out an outage.
fn halfway(now: Timestamp, expiry: Timestamp) -> Timestamp {
    now + expiry.duration_since(now) / 2
}

fn signing_failed(cause: impl std::fmt::Display) -> NotServed {
    NotServed::Refused(Notice::new(Reason::SigningFailed, cause))
}
