//! From a grant to an SVID of either kind.

use jiff::Timestamp;
use keyrail_api::pod::PodFacts;
use keyrail_issuance::Grant;
use keyrail_messages::{
    issue::Body,
    svids::{IssueX509Svid, JwtSvid, SvidRevision, X509Answer, X509Svid},
};
use keyrail_runtime::clock;
use keyrail_spiffe::{
    Audiences, SpiffeId,
    jwt::{self, Claims},
};
use keyrail_volume::{
    Notice, Reason,
    address::Address,
    keys,
    options::{Options, Password, Renewal},
};

use super::SpiffeClass;
use crate::{
    backend::{Backend, Material, NotServed, Order, Outcome, material::Token},
    rate_limit::Meter,
};

/// Warnings of a volume's own lifetime option, which a socket does not have.
const OF_LIFETIME_OPTION: [&str; 2] = ["LifetimeCut", "LifetimeRaised"];

impl SpiffeClass<'_> {
    /// The options of a volume whose certificate is an SVID: the ID is its only name.
    pub fn options(self) -> Result<Options, Notice> {
        let given = [
            (keys::CLASS, self.tls.name.as_str()),
            (keys::SPIFFE, "true"),
            (keys::SHORT_NAMES, "false"),
        ];
        let mut options = Options::parse(&given.into_iter().collect())?;
        options.lifetime.lifetime = Some(self.settings.x509_lifetime);
        Ok(options)
    }

    /// The certificate is signed as any volume's is. It comes with what the record is to say of it.
    pub async fn x509_svid(
        self,
        grant: Grant,
        pod: &PodFacts,
        question: &IssueX509Svid,
        meter: &Meter<'_>,
    ) -> Result<(X509Answer, Option<Material>), NotServed> {
        self.warm_up().await;
        let (id, now) = (id_in(&grant)?, clock::now());
        let further = self.further_trust(now).map_err(NotServed::Waiting)?;
        match &question.check {
            Some(held) if held.bundles != further.version => {
                return Ok((X509Answer::Changed, None));
            }
            Some(_) => {}
            None => meter
                .charge(further.federation.length)
                .map_err(NotServed::Waiting)?,
        }
        let order = Order {
            grant,
            pod,
            volume: &question.socket.volume,
            options: self.options().map_err(NotServed::Refused)?,
            renewal: Renewal::InPlace,
            public_key: question.public_key.as_ref(),
            is_throwaway: false,
            held: question.check.as_ref().map(|held| &held.certificate),
            held_source: None,
            password: Password::default(),
            password_version: String::new(),
            meter,
            warnings: further.warnings.clone(),
        };
        let (mut content, material) = match self.tls.issue(order).await? {
            Outcome::Issued(content, material) => (*content, *material),
            Outcome::NeedsKey(key_type) => return Ok((X509Answer::NeedsKey(key_type), None)),
            Outcome::Unchanged => return Ok((X509Answer::Unchanged, None)),
            Outcome::Changed { .. } => return Ok((X509Answer::Changed, None)),
        };
        let (Body::Certificate { chain, trust, .. }, Some(expiry)) =
            (content.body, content.times.expires_at)
        else {
            return Err(signing_failed("the class gave no certificate"));
        };
        content
            .warnings
            .retain(|it| !OF_LIFETIME_OPTION.contains(&it.reason.as_str()));
        let svid = X509Svid {
            id,
            class: self.tls.name.clone(),
            chain,
            bundles: self.bundles(trust, &further, now),
            revision: SvidRevision {
                certificate: content.revision,
                bundles: further.version,
            },
            renew_at: halfway(now, expiry),
            warnings: content.warnings,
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
        // A token counts in whole seconds.
        let whole = |time: Timestamp| Timestamp::from_second(time.as_second()).unwrap_or(time);
        let claims = Claims {
            sub: id.clone(),
            aud: audiences.clone(),
            iat: whole(now),
            exp: whole(expiry),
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
    match grant.names() {
        [Address::Uri(uri)] => uri.parse().map_err(signing_failed),
        _ => Err(signing_failed(
            "an SVID must have a SPIFFE ID as its only name",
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
