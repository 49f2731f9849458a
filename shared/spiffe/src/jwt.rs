//! Signs and validates JWT-SVIDs. No error repeats any part of a token.

use std::fmt;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::Timestamp;
use jsonwebtoken::{Algorithm, EncodingKey, Header, Validation, errors::ErrorKind};
use keyrail_pki::{Error, PrivateKey};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::{Audiences, Bundles, Jwk, SpiffeId, jwk::Numbers};

/// How far, in seconds, the clock of a token's issuer may be ahead.
const LEEWAY: f64 = 60.0;

/// What a token says. None of it is secret.
#[derive(Clone, Debug, Serialize)]
pub struct Claims {
    /// The workload.
    pub sub: SpiffeId,
    /// Whom it is for.
    pub aud: Audiences,
    /// When it was made.
    #[serde(with = "jiff::fmt::serde::timestamp::second::required")]
    pub iat: Timestamp,
    /// When it expires.
    #[serde(with = "jiff::fmt::serde::timestamp::second::required")]
    pub exp: Timestamp,
    /// Where verifiers find OIDC discovery.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iss: Option<String>,
    /// Its own ID, from [`random_id`].
    pub jti: String,
}

/// 128 random bits, as text.
pub fn random_id() -> Result<String, Error> {
    let mut bytes = [0; 16];
    aws_lc_rs::rand::fill(&mut bytes).map_err(crypto)?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

/// A key that signs tokens.
pub struct SigningKey {
    private: EncodingKey,
    public: Jwk,
    algorithm: Algorithm,
}

impl SigningKey {
    /// Its ID is the fingerprint of its public half.
    pub fn new(key: &PrivateKey) -> Result<Self, Error> {
        let public_key = key.public_key();
        let public = Jwk {
            kid: public_key.fingerprint(),
            numbers: Numbers::of(&public_key).ok_or(Error::PrivateKey)?,
        };
        Ok(Self {
            private: match public.numbers {
                Numbers::Ec { .. } => EncodingKey::from_ec_der(key.pkcs8()),
                Numbers::Rsa { .. } => rsa_key(key.pkcs8()).or(Err(Error::PrivateKey))?,
            },
            algorithm: *public.algorithms().first().ok_or(Error::PrivateKey)?,
            public,
        })
    }

    /// What verifies its tokens.
    pub fn public(&self) -> &Jwk {
        &self.public
    }

    /// The token, in the compact form.
    pub fn sign(&self, claims: &Claims) -> Result<String, Error> {
        let mut header = Header::new(self.algorithm);
        header.kid = Some(self.public.kid.clone());
        jsonwebtoken::encode(&header, claims, &self.private).map_err(crypto)
    }
}

/// jsonwebtoken wants the PKCS#1 key that is inside.
fn rsa_key(pkcs8: &[u8]) -> yasna::ASN1Result<EncodingKey> {
    yasna::parse_der(pkcs8, |der| {
        der.read_sequence(|der| {
            let (_version, _algorithm) = (der.next().read_u8()?, der.next().read_der()?);
            Ok(EncodingKey::from_rsa_der(&der.next().read_bytes()?))
        })
    })
}

fn crypto(cause: impl fmt::Display) -> Error {
    Error::Crypto(cause.to_string())
}

/// Why a token is not valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadToken {
    /// It cannot be read, or lacks what every JWT-SVID has.
    #[error("it is no JWT-SVID: that has `alg`, `kid`, a SPIFFE ID in `sub`, `aud` and `exp`")]
    Malformed,
    /// No bundle is its trust domain's.
    #[error("its trust domain is neither ours nor among the class's federated bundles")]
    UnknownDomain,
    /// That bundle lacks its key.
    #[error("its key is not in the bundle of its trust domain")]
    UnknownKey,
    /// Its `alg` is not one of that key's.
    #[error("its algorithm is not one that is allowed for its key")]
    Algorithm,
    /// That key did not sign it.
    #[error("its signature is wrong")]
    Signature,
    /// Its `exp` has passed.
    #[error("it has expired")]
    Expired,
    /// Its `nbf` is still to come.
    #[error("it is not valid yet")]
    Early,
    /// Its `aud` lacks the audience.
    #[error("it is for another audience")]
    Audience,
}

/// The ID and the claims of a token for `audience`, if the bundle of its own trust domain vouches
/// for it.
pub fn validate(
    token: &str,
    audience: &str,
    bundles: &Bundles,
    now: Timestamp,
) -> Result<(SpiffeId, Map<String, Value>), BadToken> {
    let (id, key_id) = claimed_signer(token).ok_or(BadToken::Malformed)?;
    let bundle = bundles.get(id.domain()).ok_or(BadToken::UnknownDomain)?;
    let key = bundle.jwt_key(&key_id).ok_or(BadToken::UnknownKey)?;

    let mut rules = Validation::new(Algorithm::ES256);
    rules.algorithms = key.algorithms().to_vec();
    rules.set_required_spec_claims(&["aud", "exp"]);
    rules.set_audience(&[audience]);
    // The library would read the clock.
    rules.validate_exp = false;
    let verified = key
        .decoding_key()
        .and_then(|key| jsonwebtoken::decode::<Map<String, Value>>(token, &key, &rules));
    let claims = verified
        .map(|it| it.claims)
        .map_err(|error| match error.kind() {
            ErrorKind::InvalidAlgorithm => BadToken::Algorithm,
            ErrorKind::InvalidSignature => BadToken::Signature,
            ErrorKind::InvalidAudience => BadToken::Audience,
            _ => BadToken::Malformed,
        })?;

    let now = now.as_duration().as_secs_f64();
    let time = |name| {
        claims
            .get(name)
            .map(|it| it.as_f64().ok_or(BadToken::Malformed))
    };
    if time("exp").ok_or(BadToken::Malformed)?? <= now {
        return Err(BadToken::Expired);
    }
    if time("nbf")
        .transpose()?
        .is_some_and(|start| start > now + LEEWAY)
    {
        return Err(BadToken::Early);
    }
    Ok((id, claims))
}

/// The subject and the key ID, which are not verified yet.
fn claimed_signer(token: &str) -> Option<(SpiffeId, String)> {
    let header = jsonwebtoken::decode_header(token).ok()?;
    let is_plain =
        header.crit.is_none() && matches!(header.typ.as_deref(), None | Some("JWT" | "JOSE"));
    let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(token).ok()?;
    Some((
        claims["sub"].as_str()?.parse().ok()?,
        header.kid.filter(|_| is_plain)?,
    ))
}

#[cfg(test)]
mod tests;
