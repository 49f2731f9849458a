//! What is trusted of a trust domain, and the forms in which that is read and published.

use std::{collections::BTreeMap, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_pki::Certificate;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Jwk, TrustDomain, jwk::Numbers};

const X509_USE: &str = "x509-svid";
const JWT_USE: &str = "jwt-svid";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The bundles that a workload trusts, that of its own trust domain among them.
pub type Bundles = BTreeMap<TrustDomain, Bundle>;

/// The CAs and JWT keys of one trust domain.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Bundle {
    /// The CAs that its X.509-SVIDs lead to.
    pub x509_authorities: Vec<Certificate>,
    /// The keys that sign its JWT-SVIDs.
    pub jwt_authorities: Vec<Jwk>,
}

/// Why a text is no bundle. Entries are counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadBundle {
    /// It has neither form.
    #[error("it is neither a SPIFFE bundle in JSON, with a list `keys`, nor certificates in PEM")]
    Unreadable,
    /// Nothing in it can be trusted.
    #[error("it has no certificate, and no entry whose `use` is {X509_USE} or {JWT_USE}")]
    Empty,
    /// An entry for a CA is damaged.
    #[error("its entry {0} must have one certificate in `x5c`")]
    Certificate(usize),
    /// An entry for a JWT key is damaged.
    #[error(
        "its entry {0} must have a `kid` of its own, and an EC key or RSA of 2048 bits or more"
    )]
    Key(usize),
}

impl Bundle {
    /// Reads a SPIFFE bundle in JSON, or CA certificates in PEM.
    pub fn parse(text: &[u8]) -> Result<Self, BadBundle> {
        let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
        let bundle = if text.trim_ascii_start().starts_with(b"{") {
            Self::from_json(text)?
        } else {
            Self {
                x509_authorities: Certificate::all_from_pem(text).or(Err(BadBundle::Unreadable))?,
                jwt_authorities: Vec::new(),
            }
        };
        (bundle != Self::default())
            .then_some(bundle)
            .ok_or(BadBundle::Empty)
    }

    fn from_json(text: &[u8]) -> Result<Self, BadBundle> {
        let document: Value = serde_json::from_slice(text).or(Err(BadBundle::Unreadable))?;
        let entries = document["keys"].as_array().ok_or(BadBundle::Unreadable)?;
        let mut bundle = Self::default();
        for (number, entry) in (1..).zip(entries) {
            match entry["use"].as_str() {
                Some(X509_USE) => {
                    let ca = certificate_in(entry).ok_or(BadBundle::Certificate(number))?;
                    bundle.x509_authorities.push(ca);
                }
                Some(JWT_USE) => {
                    let key = Jwk::deserialize(entry).ok();
                    let key = key.filter(|it| it.is_sound() && bundle.jwt_key(it.id()).is_none());
                    bundle
                        .jwt_authorities
                        .push(key.ok_or(BadBundle::Key(number))?);
                }
                // The standard says to ignore other uses.
                _ => {}
            }
        }
        Ok(bundle)
    }

    pub(crate) fn jwt_key(&self, id: &str) -> Option<&Jwk> {
        self.jwt_authorities.iter().find(|key| key.id() == id)
    }

    /// As a SPIFFE bundle, which other trust domains fetch again after `refresh_hint`.
    pub fn to_spiffe_json(&self, refresh_hint: Duration) -> Value {
        let cas = self.x509_authorities.iter().map(|ca| {
            // Readers go by the certificate, but some check that these agree with it.
            let mut entry = Numbers::of(ca.public_key()).map_or(json!({}), |it| json!(it));
            entry["use"] = X509_USE.into();
            entry["x5c"] = json!([BASE64_STANDARD.encode(ca.der())]);
            entry
        });
        let keys = self.jwt_authorities.iter().map(|key| entry(key, JWT_USE));
        json!({"keys": Vec::from_iter(cas.chain(keys)), "spiffe_refresh_hint": refresh_hint.as_secs()})
    }

    /// Its JWT keys, as the Workload API gives them.
    pub fn to_key_set(&self) -> Value {
        json!({"keys": self.jwt_authorities})
    }

    /// Its JWT keys for OIDC verifiers, many of which skip a key without `use` or `alg`.
    pub fn to_oidc_key_set(&self) -> Value {
        let keys = self.jwt_authorities.iter().map(|key| {
            let mut entry = entry(key, "sig");
            entry["alg"] = json!(key.algorithms().first());
            entry
        });
        json!({"keys": Vec::from_iter(keys)})
    }
}

fn entry(key: &Jwk, usage: &str) -> Value {
    let mut entry = json!(key);
    entry["use"] = usage.into();
    entry
}

fn certificate_in(entry: &Value) -> Option<Certificate> {
    let [der] = entry["x5c"].as_array()?.as_slice() else {
        return None;
    };
    Certificate::from_der(BASE64_STANDARD.decode(der.as_str()?).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use keyrail_pki::{Authority, KeyType, PrivateKey};
    use proptest::prelude::*;

    use super::*;
    use crate::jwt::SigningKey;

    fn bundle(key_type: KeyType) -> Bundle {
        let now = Timestamp::UNIX_EPOCH;
        let ca = Authority::generate("ca", key_type, now, now + Duration::from_secs(60)).unwrap();
        let key = SigningKey::new(&PrivateKey::generate(key_type).unwrap()).unwrap();
        Bundle {
            x509_authorities: vec![ca.certificate().clone()],
            jwt_authorities: vec![key.public().clone()],
        }
    }

    fn parse(document: &Value) -> Result<Bundle, BadBundle> {
        Bundle::parse(document.to_string().as_bytes())
    }

    #[test]
    fn what_is_published_is_read_back() {
        for (key_type, kind) in [
            (KeyType::P256, "EC"),
            (KeyType::P384, "EC"),
            (KeyType::Rsa2048, "RSA"),
        ] {
            let bundle = bundle(key_type);
            let published = bundle.to_spiffe_json(Duration::from_secs(300));
            assert_eq!(published["keys"][0]["kty"], kind);
            assert_eq!(published["spiffe_refresh_hint"], 300);
            assert_eq!(parse(&published), Ok(bundle));
        }
    }

    #[test]
    fn pem_is_read_as_editors_leave_it() {
        let cas = bundle(KeyType::P256).x509_authorities;
        let text = format!("\u{feff}# Theirs\n{}", cas[0].to_pem()).replace('\n', "\r\n");
        assert_eq!(
            Bundle::parse(text.as_bytes()).unwrap().x509_authorities,
            cas
        );
        assert_eq!(Bundle::parse(b" \n"), Err(BadBundle::Empty));
        assert_eq!(Bundle::parse(b"https://a"), Err(BadBundle::Unreadable));
    }

    #[test]
    fn a_damaged_entry_is_named_and_nothing_private_is_kept() {
        let good = bundle(KeyType::P256).to_spiffe_json(Duration::ZERO);
        for (entry, member, value, expected) in [
            (0, "x5c", json!([]), Err(BadBundle::Certificate(1))),
            (0, "x5c", json!(["AAAA"]), Err(BadBundle::Certificate(1))),
            (1, "kid", json!(""), Err(BadBundle::Key(2))),
            (1, "kty", json!("oct"), Err(BadBundle::Key(2))),
            (1, "x", good["keys"][1]["y"].clone(), Err(BadBundle::Key(2))),
            (1, "use", json!("wit-svid"), Ok(0)),
            (1, "d", json!("private"), Ok(1)),
        ] {
            let mut document = good.clone();
            document["keys"][entry][member] = value;
            let read = parse(&document);
            assert!(!format!("{read:?}").contains("private"));
            assert_eq!(
                read.map(|it| it.jwt_authorities.len()),
                expected,
                "{document}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_change_of_one_byte_gives_a_key_that_clients_cannot_read(at: prop::sample::Index, byte: u8) {
            let mut text = bundle(KeyType::P256).to_spiffe_json(Duration::ZERO).to_string().into_bytes();
            *at.get_mut(&mut text) = byte;
            let keys = Bundle::parse(&text).unwrap_or_default().jwt_authorities;
            prop_assert!(keys.iter().all(|key| key.decoding_key().is_ok()));
        }
    }
}
