//! What is trusted of a trust domain, and the forms in which that is read and published.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use keyrail_pki::{
    Certificate,
    roots::{LeftOut, Roots},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    Jwk, TrustDomain,
    jwk::{Numbers, ed25519},
};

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

/// Why a text is no bundle.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadBundle {
    /// It has neither form.
    #[error("it is neither a SPIFFE bundle in JSON, with a list `keys`, nor certificates in PEM")]
    Unreadable,
    /// It has nothing that was meant to be trusted.
    #[error("it has no certificate, and no entry whose `use` is {X509_USE} or {JWT_USE}")]
    Empty,
    /// All that it has is left out, and this first.
    #[error("it has nothing usable, but {0}")]
    Unusable(Skipped),
}

/// A part of a bundle that is not trusted. Entries are counted from 1. Its message completes
/// "left out: …".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Skipped {
    /// A certificate.
    #[error(transparent)]
    Root(LeftOut),
    /// An entry for a CA.
    #[error("entry {0}, which has no certificate in `x5c`")]
    Certificate(usize),
    /// An entry for a JWT key.
    #[error("entry {0}, which needs a `kid` of its own, and an EC key or RSA of 2048 bits or more")]
    Key(usize),
}

/// What a text holds.
#[derive(Debug, Default, PartialEq)]
pub struct Parsed {
    /// What is to be trusted.
    pub bundle: Bundle,
    /// The standard has a reader go on without these.
    pub skipped: Vec<Skipped>,
    /// How often its publisher wants it fetched.
    pub refresh_hint: Option<Duration>,
}

impl Parsed {
    fn add_roots(&mut self, roots: Roots) {
        let Roots { trusted, left_out } = roots.for_go();
        self.bundle.x509_authorities.extend(trusted);
        self.skipped.extend(left_out.into_iter().map(Skipped::Root));
    }

    fn add_json(&mut self, text: &[u8]) -> Result<(), BadBundle> {
        let document: Value = serde_json::from_slice(text).or(Err(BadBundle::Unreadable))?;
        let entries = document["keys"].as_array().ok_or(BadBundle::Unreadable)?;
        let hint = document["spiffe_refresh_hint"].as_u64();
        self.refresh_hint = hint.filter(|it| *it > 0).map(Duration::from_secs);
        for (number, entry) in (1..).zip(entries) {
            match entry["use"].as_str() {
                Some(X509_USE) => match root_in(entry) {
                    Some(root) => self.add_roots(root),
                    None => self.skipped.push(Skipped::Certificate(number)),
                },
                Some(JWT_USE) => {
                    let is_usable =
                        |it: &Jwk| it.is_sound() && self.bundle.jwt_key(it.id()).is_none();
                    match Jwk::deserialize(entry).ok().filter(is_usable) {
                        Some(key) => self.bundle.jwt_authorities.push(key),
                        None => self.skipped.push(Skipped::Key(number)),
                    }
                }
                // The standard says to ignore other uses.
                _ => {}
            }
        }
        Ok(())
    }
}

impl Bundle {
    /// Reads a SPIFFE bundle in JSON, or CA certificates.
    pub fn parse(text: &[u8]) -> Result<Parsed, BadBundle> {
        let (text, mut parsed) = (
            text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text),
            Parsed::default(),
        );
        match text.trim_ascii_start().starts_with(b"{") {
            true => parsed.add_json(text)?,
            false => parsed.add_roots(Roots::read(text).or(Err(BadBundle::Unreadable))?),
        }
        if parsed.bundle == Self::default() {
            let first = parsed.skipped.into_iter().next();
            return Err(first.map_or(BadBundle::Empty, BadBundle::Unusable));
        }
        Ok(parsed)
    }

    /// The trust domains that its CAs say they are of.
    pub fn named_domains(&self) -> BTreeSet<TrustDomain> {
        let names = self.x509_authorities.iter().flat_map(Certificate::names);
        let domain = |name: String| name.strip_prefix("spiffe://")?.parse().ok();
        names.filter_map(|it| domain(it.to_string())).collect()
    }

    pub(crate) fn jwt_key(&self, id: &str) -> Option<&Jwk> {
        self.jwt_authorities.iter().find(|key| key.id() == id)
    }

    /// As a SPIFFE bundle, which other trust domains fetch again after `refresh_hint`.
    pub fn to_spiffe_json(&self, refresh_hint: Duration) -> Value {
        let cas = self.x509_authorities.iter().map(|ca| {
            // Readers go by the certificate, but some check that these agree with it.
            let numbers = Numbers::of(ca.public_key()).map(|it| json!(it));
            let mut entry = numbers
                .or_else(|| ed25519(ca.public_key()))
                .unwrap_or(json!({}));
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

/// The standard says to take the first of several.
fn root_in(entry: &Value) -> Option<Roots> {
    let der = BASE64_STANDARD.decode(entry["x5c"][0].as_str()?).ok()?;
    Roots::read(&der).ok().filter(|_| !der.is_empty())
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

    fn parse(document: &Value) -> Result<Parsed, BadBundle> {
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
            assert_eq!(parse(&published).unwrap().bundle, bundle);
        }
    }

    #[test]
    fn pem_is_read_as_editors_leave_it() {
        let cas = bundle(KeyType::P256).x509_authorities;
        let text = format!("\u{feff}# Theirs\n{}", cas[0].to_pem()).replace('\n', "\r\n");
        assert_eq!(
            Bundle::parse(text.as_bytes())
                .unwrap()
                .bundle
                .x509_authorities,
            cas
        );
        assert_eq!(Bundle::parse(b" \n"), Err(BadBundle::Empty));
        assert_eq!(Bundle::parse(b"https://a"), Err(BadBundle::Unreadable));
    }

    #[test]
    fn an_odd_entry_costs_only_itself_and_nothing_private_is_kept() {
        use Skipped::{Certificate, Key};
        let good = bundle(KeyType::P256).to_spiffe_json(Duration::ZERO);
        let several = json!([good["keys"][0]["x5c"][0], "AAAA"]);
        for (entry, member, value, expected) in [
            (0, "x5c", json!([]), (1, Some(Certificate(1)))),
            (0, "x5c", json!(["AAAA"]), (1, Some(Certificate(1)))),
            (0, "x5c", several, (2, None)),
            (1, "kid", json!(""), (1, Some(Key(2)))),
            (1, "kty", json!("OKP"), (1, Some(Key(2)))),
            (1, "x", good["keys"][1]["y"].clone(), (1, Some(Key(2)))),
            (1, "use", json!("wit-svid"), (1, None)),
            (1, "d", json!("private"), (2, None)),
        ] {
            let mut document = good.clone();
            document["keys"][entry][member] = value;
            let Parsed {
                bundle,
                mut skipped,
                ..
            } = parse(&document).unwrap();
            assert!(!format!("{bundle:?}").contains("private"));
            let kept = bundle.x509_authorities.len() + bundle.jwt_authorities.len();
            assert_eq!((kept, skipped.pop()), expected, "{document}");
        }
        let only_odd = json!({"keys": [{"use": X509_USE}]});
        assert_eq!(parse(&only_odd), Err(BadBundle::Unusable(Certificate(1))));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_change_of_one_byte_gives_a_key_that_clients_cannot_read(at: prop::sample::Index, byte: u8) {
            let mut text = bundle(KeyType::P256).to_spiffe_json(Duration::ZERO).to_string().into_bytes();
            *at.get_mut(&mut text) = byte;
            let keys = Bundle::parse(&text).unwrap_or_default().bundle.jwt_authorities;
            prop_assert!(keys.iter().all(|key| key.decoding_key().is_ok()));
        }
    }
}
