//! From the issuer's answer to files.

use std::time::Duration;

use jiff::Timestamp;
use keyrail_bus::issue::{Body, Content, Revision, Times};
use keyrail_pki::{Authority, Certificate, KeyType, Leaf, PrivateKey, Usage, files::Tls};
use keyrail_volume::{
    Notice,
    options::{Options, Password, PasswordSource, Renewal},
};

use crate::store::{Filling, Record};

const THROWAWAY_LIFETIME: Duration = Duration::from_secs(300);

/// What a volume is made from.
pub struct Material {
    pub content: Content,
    pub key: Option<PrivateKey>,
}

impl Material {
    /// For a deleting Pod that the issuer cannot serve. The CA's key is dropped here, so nobody trusts it.
    pub fn self_signed(
        options: &Options,
        renewal: Renewal,
        now: Timestamp,
    ) -> Result<Self, keyrail_pki::Error> {
        let not_after = now + THROWAWAY_LIFETIME;
        let authority = Authority::generate("Keyrail throwaway", KeyType::P256, now, not_after)?;
        let key = PrivateKey::generate(KeyType::P256)?;
        let leaf = authority.sign(&Leaf {
            public_key: &key.public_key(),
            common_name: "throwaway certificate for a deleting pod",
            domain_components: &[],
            addresses: &[],
            usage: Usage::Both,
            now,
            not_after,
        })?;
        let password = if let PasswordSource::Typed(typed) = &options.output.password {
            typed.clone()
        } else {
            Password::default()
        };
        let body = Body::Certificate {
            chain: vec![leaf],
            trust: vec![authority.certificate().clone()],
            password,
        };
        let content = Content {
            body,
            renewal,
            revision: Revision::default(),
            times: Times::default(),
            warnings: Vec::new(),
        };
        Ok(Self {
            content,
            key: Some(key),
        })
    }

    /// The files, and in `record` what there is to know about them.
    pub fn render(&self, options: &Options, record: &mut Record) -> Result<Filling, Notice> {
        let unusable = |cause: &dyn std::fmt::Display| {
            Notice::new(
                "BadAnswer",
                format_args!("the issuer's answer is unusable: {cause}"),
            )
        };
        let (files, trust) = match &self.content.body {
            Body::Certificate { trust, .. } if trust.is_empty() => {
                return Err(unusable(&"it trusts no CA"));
            }
            Body::Files(files) if files.is_empty() => return Err(unusable(&"it has no files")),
            Body::Files(files) => (files.clone(), None),
            Body::Certificate {
                chain,
                trust,
                password,
            } => {
                let files = Tls {
                    trust,
                    chain,
                    key: self.key.as_ref(),
                }
                .files(&options.output, password);
                // With a password that can change, the same trust need not make the same file.
                let is_fixed = matches!(options.output.password, PasswordSource::Typed(_));
                (
                    files.map_err(|error| unusable(&error))?,
                    is_fixed.then(|| trust.iter().map(Certificate::fingerprint).collect()),
                )
            }
        };
        (record.times, record.revision, record.trust) =
            (self.content.times, self.content.revision.clone(), trust);
        record.certificate = crate::summary::certificate_in(&self.content.body);
        Ok(Filling {
            files,
            key_access: options.output.key_access,
        })
    }
}
