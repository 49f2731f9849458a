//! What a class publishes for other trust domains, and the identity under which it does.

use std::time::Duration;

use jiff::Timestamp;
use keyrail_api::secret_class::{PublishBundle, SecretClassSpec};
use keyrail_pki::{Certificate, KeyType, Leaf, PrivateKey, Usage};
use keyrail_spiffe::{Bundle, TrustDomain};
use keyrail_volume::{Notice, Reason, address::Address, duration::HOUR};
use serde_json::Value;

use super::{
    class::AutoTls,
    sign::{chain_of, whole_seconds},
    spiffe,
};
use crate::backend::{BadClass, NotServed, fields};

/// No Pod can have this path.
const PATH: &str = "keyrail/bundle-endpoint";
const LIFETIME: Duration = HOUR;

/// A class's `publishBundle`, parsed.
pub struct Published {
    domain: TrustDomain,
    pub host_names: Vec<String>,
    refresh_hint: Duration,
    /// For how long a new CA or key is published before it signs.
    pub notice: Duration,
}

impl Published {
    pub fn parse(spec: &PublishBundle, class: &SecretClassSpec) -> Result<Self, BadClass> {
        let hint = spec
            .refresh_hint
            .as_ref()
            .map(|it| fields::duration("publishBundle.refreshHint", it));
        let name = |text: &String| {
            let name = fields::name("publishBundle.hostNames", text.trim().trim_end_matches('.'));
            name.map(|it| it.to_string())
        };
        Ok(Self {
            domain: spiffe::domain(class.policy.as_ref(), "publishBundle")?,
            host_names: spec.host_names.iter().map(name).collect::<Result<_, _>>()?,
            refresh_hint: hint.transpose()?.unwrap_or(PublishBundle::USUAL_HINT),
            notice: class.followers_notice(),
        })
    }
}

/// The endpoint's own key and certificate.
pub struct Identity {
    pub key: PrivateKey,
    pub chain: Vec<Certificate>,
    /// Of the CA that signed it.
    pub signer: String,
}

impl AutoTls {
    /// The SPIFFE bundle, and how long it may be kept.
    pub fn published_bundle(&self, now: Timestamp) -> Result<(Value, Duration), Notice> {
        let bundle = match self.as_spiffe() {
            Some(class) => class.own_bundle(now)?,
            None => Bundle {
                x509_authorities: self.trust(now)?.without_fetched().for_go().trusted,
                jwt_authorities: Vec::new(),
            },
        };
        let of_spiffe = self.spiffe.as_ref().map(spiffe::Spiffe::refresh_hint);
        let asked = self.published.as_ref().map(|it| it.refresh_hint);
        let hint = asked
            .into_iter()
            .chain(of_spiffe)
            .min()
            .unwrap_or(PublishBundle::USUAL_HINT);
        Ok((bundle.to_spiffe_json(hint), hint))
    }

    /// The CA that the endpoint is to use now. It is the old one for as long as that is trusted, so that
    /// a client which was away for most of a rotation can still learn of the new one.
    pub fn endpoint_signer(&self, now: Timestamp) -> Result<String, Notice> {
        let cas = self.cas()?;
        Ok(self
            .signer(&cas, Duration::ZERO, now, || self.cached_longest_in_use())?
            .id
            .to_owned())
    }

    pub fn endpoint_identity(
        &self,
        published: &Published,
        now: Timestamp,
    ) -> Result<Identity, NotServed> {
        let cas = self.cas().map_err(NotServed::Waiting)?;
        let signer = self.signer(&cas, Duration::ZERO, now, || self.cached_longest_in_use());
        let signer = signer.map_err(NotServed::Waiting)?;
        let key = PrivateKey::generate(KeyType::P256);
        let key = key.map_err(|fault| NotServed::Refused(Notice::new(Reason::KeyFailed, fault)))?;
        let id = Address::Uri(format!("{}/{PATH}", published.domain.id()));
        let hosts = published.host_names.iter().cloned().map(Address::Dns);
        let authority = signer.authority();
        let leaf = Leaf {
            public_key: &key.public_key(),
            common_name: "Keyrail bundle endpoint",
            domain_components: &[],
            // A name that the CA may not have would spoil the certificate for clients that go by the ID.
            addresses: &Vec::from_iter(
                [id].into_iter()
                    .chain(hosts.filter(|it| authority.permits(it))),
            ),
            usage: Usage::Server,
            now,
            not_after: whole_seconds(now + LIFETIME.min(signer.cap.longest))
                .min(authority.expiry()),
        };
        Ok(Identity {
            chain: chain_of(authority, &leaf)?,
            key,
            signer: signer.id.to_owned(),
        })
    }
}
