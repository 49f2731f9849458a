//! The public half of a JWT key.

use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED, ECDSA_P384_SHA384_FIXED, ECDSA_P521_SHA512_FIXED, ParsedPublicKey,
};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::{Algorithm, DecodingKey};
use keyrail_pki::PublicKey;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use x509_parser::{
    oid_registry::OID_SIG_ED25519, prelude::FromDer, public_key, x509::SubjectPublicKeyInfo,
};

/// The lengths of an RSA modulus, in bytes.
const RSA_LENGTHS: std::ops::RangeInclusive<usize> = 256..=1024;
/// The first byte of a point with both coordinates, in SEC 1.
const UNCOMPRESSED: u8 = 4;

/// A JSON Web Key. It has no room for private members, so none can be passed on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Jwk {
    pub(crate) kid: String,
    #[serde(flatten)]
    pub(crate) numbers: Numbers,
}

/// Each is in base64url.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kty", rename_all = "UPPERCASE")]
pub(crate) enum Numbers {
    Ec { crv: Curve, x: String, y: String },
    Rsa { n: String, e: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Curve {
    #[serde(rename = "P-256")]
    P256,
    #[serde(rename = "P-384")]
    P384,
    #[serde(rename = "P-521")]
    P521,
}

impl Jwk {
    /// The `kid` of the tokens that it verifies.
    pub fn id(&self) -> &str {
        &self.kid
    }

    /// Whether it has an ID, and its numbers make a key. Clients drop all bundles for one that
    /// they cannot read.
    pub(crate) fn is_sound(&self) -> bool {
        let check = || match &self.numbers {
            Numbers::Ec { crv, x, y } => {
                let (x, y) = (decode(x)?, decode(y)?);
                let algorithm = match crv {
                    Curve::P256 => &ECDSA_P256_SHA256_FIXED,
                    Curve::P384 => &ECDSA_P384_SHA384_FIXED,
                    Curve::P521 => &ECDSA_P521_SHA512_FIXED,
                };
                let point = [&[UNCOMPRESSED][..], &x, &y].concat();
                Some(x.len() == y.len() && ParsedPublicKey::new(algorithm, point).is_ok())
            }
            Numbers::Rsa { n, e } => {
                Some(RSA_LENGTHS.contains(&decode(n)?.len()) && (1..=4).contains(&decode(e)?.len()))
            }
        };
        !self.kid.is_empty() && check() == Some(true)
    }

    /// The algorithms that JWT-SVID allows for it, the most usual first.
    pub(crate) fn algorithms(&self) -> &'static [Algorithm] {
        use Algorithm::{ES256, ES384, PS256, PS384, PS512, RS256, RS384, RS512};
        match self.numbers {
            Numbers::Ec { crv, .. } => match crv {
                Curve::P256 => &[ES256],
                Curve::P384 => &[ES384],
                // jsonwebtoken has no ES512. Clients still get the key.
                Curve::P521 => &[],
            },
            Numbers::Rsa { .. } => &[RS256, RS384, RS512, PS256, PS384, PS512],
        }
    }

    pub(crate) fn decoding_key(&self) -> jsonwebtoken::errors::Result<DecodingKey> {
        match &self.numbers {
            Numbers::Ec { x, y, .. } => DecodingKey::from_ec_components(x, y),
            Numbers::Rsa { n, e } => DecodingKey::from_rsa_components(n, e),
        }
    }
}

impl Numbers {
    /// `None` for a kind of key that no SPIFFE bundle may have.
    pub(crate) fn of(key: &PublicKey) -> Option<Self> {
        let encode = |number: &[u8]| BASE64_URL_SAFE_NO_PAD.encode(number);
        let (_, info) = SubjectPublicKeyInfo::from_der(key.der()).ok()?;
        match info.parsed().ok()? {
            public_key::PublicKey::RSA(rsa) => Some(Self::Rsa {
                // DER puts a zero before a number whose first bit is set, and JOSE does not.
                n: encode(rsa.modulus.strip_prefix(&[0]).unwrap_or(rsa.modulus)),
                e: encode(rsa.exponent),
            }),
            public_key::PublicKey::EC(point) => {
                let coordinates = point.data().strip_prefix(&[UNCOMPRESSED])?;
                let (x, y) = coordinates.split_at(coordinates.len() / 2);
                let crv = match x.len() {
                    32 => Curve::P256,
                    48 => Curve::P384,
                    66 => Curve::P521,
                    _ => return None,
                };
                Some(Self::Ec {
                    crv,
                    x: encode(x),
                    y: encode(y),
                })
            }
            _ => None,
        }
    }
}

/// The members for a CA's key of this kind, which signs no token.
pub(crate) fn ed25519(key: &PublicKey) -> Option<Value> {
    let (_, info) = SubjectPublicKeyInfo::from_der(key.der()).ok()?;
    let x = BASE64_URL_SAFE_NO_PAD.encode(&info.subject_public_key);
    (info.algorithm.algorithm == OID_SIG_ED25519)
        .then(|| json!({"kty": "OKP", "crv": "Ed25519", "x": x}))
}

fn decode(number: &str) -> Option<Vec<u8>> {
    BASE64_URL_SAFE_NO_PAD.decode(number).ok()
}
